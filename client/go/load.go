package pannier

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	pb "pannier/v1"
)

// maxDecodeRounds is how often a call asks again for a key whose value does not decode.
const maxDecodeRounds = 3

// A Loader reads a key from its source, or returns [ErrNotFound]. It runs on the caller's
// goroutine. It should hand its context on, and may pass that to [Annotate].
type Loader[T any] func(ctx context.Context, key string) (T, error)

// A BatchLoader is a [Loader] of many keys. It leaves out those that the source does not have, and
// may pass its context to [AnnotateKey].
type BatchLoader[T any] func(ctx context.Context, keys []string) (map[string]T, error)

// GetOrLoad is [Namespace.GetOrLoad] with the [JSON] codec.
func GetOrLoad[T any](
	ctx context.Context, client *Client, namespace, key string, loader Loader[T], options ...Option,
) (T, error) {
	return NewNamespace(client, namespace, JSON[T]()).GetOrLoad(ctx, key, loader, options...)
}

// GetOrLoad returns the key's value, or [ErrNotFound]. On a miss, one caller in the whole fleet
// runs its loader, and the others wait for it. A value that does not decode is a miss too. While
// the sidecar is away, the callers in this process share a load, and nothing is cached.
func (n *Namespace[T]) GetOrLoad(ctx context.Context, key string, loader Loader[T], options ...Option) (T, error) {
	var zero T
	if response := n.nearCopy(ctx, key); response != nil {
		if !isFound(response) {
			n.client.counts.addNearHit(response)
			return zero, ErrNotFound
		} else if value, err := n.decodeComplete(response.Value); err == nil {
			n.client.counts.addNearHit(response)
			return value, nil
		}
	}
	found, failures, err := n.getOrLoad(ctx, []string{key}, options,
		func(ctx context.Context, _ []string) (map[string]T, error) {
			value, err := loader(ctx, key)
			return map[string]T{key: value}, err
		})
	if err != nil {
		return zero, err
	} else if value, ok := found[key]; ok {
		return value, nil
	} else if err := failures[key]; err != nil {
		return zero, err
	}
	return zero, ErrNotFound
}

// GetOrLoadMany is GetOrLoad for many keys, and returns those that were found. The loader gets the
// keys that nobody has cached or is loading, and may run more than once. Its error is the call's.
// If the sidecar fails some keys, a [*PartialError] comes with the rest.
func (n *Namespace[T]) GetOrLoadMany(
	ctx context.Context, keys []string, loader BatchLoader[T], options ...Option,
) (map[string]T, error) {
	found, failures, err := n.getOrLoad(ctx, distinct(keys), options, loader)
	if err != nil {
		return nil, err
	}
	return found, partialError(failures)
}

func (n *Namespace[T]) getOrLoad(
	ctx context.Context, keys []string, options []Option, loader BatchLoader[T],
) (map[string]T, map[string]error, error) {
	l := &loading[T]{Namespace: n, loader: loader, options: options, found: make(map[string]T, len(keys))}
	err := l.obtain(ctx, keys)
	n.client.counts.addError(l.sidecarError)
	return l.found, l.failures, err
}

// A loading is one call with a loader. Each key comes from the near cache, the sidecar or a load.
// lease.go has the loads that are cached, and fallback.go those without a sidecar.
type loading[T any] struct {
	*Namespace[T]
	loader  BatchLoader[T]
	options []Option

	// A key that ends in neither map is "not found".
	found    map[string]T
	failures map[string]error
	// misfits has the keys for which a value did not decode.
	misfits map[string]misfit
	// sidecarError is for the counts, which must not take a loader's error for the sidecar's.
	sidecarError error
}

type misfit struct {
	// checksums has one for each value that did not decode, and err is the last one's.
	checksums      []uint32
	err            error
	wasInvalidated bool
}

func (l *loading[T]) obtain(ctx context.Context, keys []string) error {
	c := l.client
	if err := checkRead(ctx, l.name, keys...); err != nil {
		return err
	}
	var missing, private []string
	for _, key := range keys {
		if response := l.nearCopy(ctx, key); response != nil && l.takeCached(key, response) {
			c.counts.addNearHit(response)
		} else if c.isOff() || len(runningLoadsOf(ctx, fullKey{l.name, key})) > 0 {
			private = append(private, key) // A loader that asks for its own key would wait for itself.
		} else {
			missing = append(missing, key)
		}
	}
	if _, err := l.load(ctx, private); err != nil {
		return err
	}
	if len(missing) <= 1 {
		return l.fetch(ctx, missing)
	}
	limits, err := c.limits(ctx, c.budgetBeforeLoad(ctx))
	if l.sidecarError = err; isAway(ctx, err) {
		return l.fallBack(ctx, missing)
	} else if err != nil {
		return err
	}
	for batch := range split(missing, limits, lengthOf) {
		if err := l.fetch(ctx, batch); err != nil {
			return err
		}
	}
	return nil
}

// fetch asks for keys that fit one request, until each is settled. The first request waits for no
// load, so its timeout tells a silent sidecar from a slow load. After that, probes do.
func (l *loading[T]) fetch(ctx context.Context, keys []string) error {
	when, waitUntil := pb.WhenLoading_WHEN_LOADING_RETURN, time.Time{}
	for len(keys) > 0 {
		q := query{namespace: l.name, wantLease: true, when: when, undecodable: l.checksumsOf(keys)}
		responses, err := l.client.askForLeases(ctx, q, keys, waitUntil)
		if hasCode(err, codes.InvalidArgument) && len(q.undecodable) > 0 {
			keys = l.failMisfits(keys) // The namespace has an origin, whose values no loader replaces.
			continue
		} else if err != nil {
			return l.giveUpAsking(ctx, keys, err, !waitUntil.IsZero())
		}
		l.client.localLoads.forget()
		if err := l.loadLeased(ctx, keys, responses); err != nil {
			return err
		}
		if keys, err = l.settle(ctx, keys, responses); err != nil {
			return err
		}
		if !waitUntil.IsZero() {
			when = pb.WhenLoading_WHEN_LOADING_WAIT
		} else if slices.ContainsFunc(responses, mustWait) {
			// The namespace may allow a stale value.
			when, waitUntil = pb.WhenLoading_WHEN_LOADING_UNSPECIFIED, time.Now().Add(l.client.options.LoadTimeout)
		}
	}
	return nil
}

// giveUpAsking ends the keys of a request that failed.
func (l *loading[T]) giveUpAsking(ctx context.Context, keys []string, err error, wasWaiting bool) error {
	l.sidecarError = err
	switch {
	case wasWaiting && ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded):
		err = fmt.Errorf("pannier: another caller's load outlasted LoadTimeout: %w", context.DeadlineExceeded)
	case isAway(ctx, err):
		return l.fallBack(ctx, keys)
	case !errors.Is(err, ErrUnavailable) && !errors.Is(err, ErrLimitExceeded):
		return err
	}
	for _, key := range keys {
		l.fail(key, err)
	}
	return nil
}

// settle takes the replies that have no lease, and returns the keys to ask for again.
func (l *loading[T]) settle(ctx context.Context, keys []string, responses []*pb.GetResponse) (again []string, err error) {
	var hopeless, unreplaced []string
	anyFit := slices.ContainsFunc(responses, didFit)
	for i, response := range responses {
		switch key := keys[i]; {
		case len(response.Lease) > 0:
		case mustWait(response) || anyFit && !didFit(response):
			again = append(again, key)
		case response.Outcome == pb.Outcome_OUTCOME_FAILED:
			l.sidecarError = errorOf(response.Failure)
			l.fail(key, l.sidecarError)
		case l.takeCached(key, response):
			l.client.counts.sidecarHits.Add(1)
		case len(l.misfits[key].checksums) > maxDecodeRounds:
			hopeless = append(hopeless, key)
		default:
			again = append(again, key)
			if m := l.misfits[key]; m.cameBack() && !m.wasInvalidated {
				m.wasInvalidated = true
				l.misfits[key], unreplaced = m, append(unreplaced, key)
			}
		}
	}
	if len(unreplaced) > 0 {
		// If this fails, so does the next request, or the rounds run out.
		_, _ = l.client.sendOrKeep(ctx, l.client.budgetBeforeLoad(ctx), scope{l.name, true}, Invalidation{Keys: unreplaced})
	}
	_, err = l.load(ctx, hopeless)
	return again, err
}

// cameBack tells whether the sidecar sent a value that it was asked to pass over, as 0.2.0 does.
func (m misfit) cameBack() bool {
	last := len(m.checksums) - 1
	return slices.Contains(m.checksums[:last], m.checksums[last])
}

// takeCached takes a value or a "not found". It returns false if the value does not decode.
func (l *loading[T]) takeCached(key string, response *pb.GetResponse) bool {
	if !isFound(response) {
		return true
	}
	err := l.take(key, response.Value)
	if err != nil {
		l.client.warnOfShape(l.name, err)
		l.client.near.discard(fullKey{l.name, key})
		if l.misfits == nil {
			l.misfits = map[string]misfit{}
		}
		m := l.misfits[key]
		m.checksums, m.err = append(m.checksums, crc32.ChecksumIEEE(response.Value)), err
		l.misfits[key] = m
	}
	return err == nil
}

func (l *loading[T]) take(key string, data []byte) error {
	value, err := l.decodeComplete(data)
	if err == nil {
		l.found[key] = value
	}
	return err
}

func (l *loading[T]) fail(key string, err error) {
	if l.failures == nil {
		l.failures = map[string]error{}
	}
	l.failures[key] = err
}

// failMisfits gives each misfit its codec's error, and returns the other keys.
func (l *loading[T]) failMisfits(keys []string) (others []string) {
	for _, key := range keys {
		if m, ok := l.misfits[key]; ok {
			l.fail(key, m.err)
		} else {
			others = append(others, key)
		}
	}
	return others
}

func (l *loading[T]) checksumsOf(keys []string) (checksums []uint32) {
	for _, key := range keys {
		checksums = append(checksums, l.misfits[key].checksums...)
	}
	return checksums
}

// load runs the loader and takes its values. It returns a fill for each key, with no lease yet.
func (l *loading[T]) load(ctx context.Context, keys []string) ([]*pb.FillRequest, error) {
	if len(keys) == 0 {
		return nil, nil
	}
	ctx, running, err := beginLoad(ctx, l.name, keys, l.options)
	if err != nil {
		return nil, err
	}
	defer running.hasEnded.Store(true)
	l.client.counts.loads.Add(uint64(len(keys)))
	values, err := l.loader(ctx, slices.Clone(keys))
	if errors.Is(err, ErrNotFound) {
		values = nil
	} else if err != nil {
		return nil, err
	}
	fills := make([]*pb.FillRequest, len(keys))
	for i, key := range keys {
		var data []byte
		value, found := values[key]
		if found {
			if data, err = l.encode(value); err != nil {
				return nil, err
			}
			if err = l.take(key, data); err != nil {
				return nil, err
			}
		}
		if fills[i], err = running.fillOf(ctx, key, data, found); err != nil {
			return nil, err
		}
	}
	return fills, nil
}

// budgetBeforeLoad leaves half of the caller's time for loading without the sidecar.
func (c *Client) budgetBeforeLoad(ctx context.Context) budget {
	return budget{timeout: min(c.options.Timeout, timeLeft(ctx)/2), canFallBack: true}
}

// isAway tells whether a request failed for want of a sidecar, and its caller is still there.
func isAway(ctx context.Context, err error) bool {
	return ctx.Err() == nil && (errors.Is(err, ErrUnreachable) || errors.Is(err, context.DeadlineExceeded))
}

// mustWait tells whether a key has neither an answer nor a lease yet.
func mustWait(response *pb.GetResponse) bool {
	if response.Outcome == pb.Outcome_OUTCOME_FAILED {
		return response.Failure.GetIsStopping()
	}
	return !isAnswered(response) && len(response.Lease) == 0
}
