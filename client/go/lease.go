package pannier

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "pannier/v1"
)

// renewalsPerLease lets one renewal be lost before the lease runs out.
const renewalsPerLease = 3

// leases has each key's lease.
type leases map[string][]byte

func leasesIn(keys []string, responses []*pb.GetResponse) (held leases) {
	for i, response := range responses {
		if len(response.GetLease()) > 0 {
			if held == nil {
				held = leases{}
			}
			held[keys[i]] = response.Lease
		}
	}
	return held
}

// askForLeases makes one request. With a time in waitUntil, it waits for other callers' loads, for
// as long as the sidecar answers probes.
func (c *Client) askForLeases(
	ctx context.Context, q query, keys []string, waitUntil time.Time,
) (responses []*pb.GetResponse, err error) {
	b := c.budgetBeforeLoad(ctx)
	if !waitUntil.IsZero() {
		var stop func()
		ctx, stop = c.whileAnswering(ctx)
		defer stop()
		b.timeout = time.Until(waitUntil)
	}
	switch {
	case len(keys) == 1:
		responses = make([]*pb.GetResponse, 1)
		responses[0], err = c.get(ctx, b, q, keys[0])
	case waitUntil.IsZero():
		responses, err = c.getManyToTheEnd(ctx, b, q, keys)
	default:
		responses, err = c.getMany(ctx, b, q, keys)
	}
	if err != nil && context.Cause(ctx) == errFrozen {
		return nil, c.unreachable(errFrozen)
	}
	return responses, err
}

// getManyToTheEnd lets a request outlive a caller who leaves, and then gives its leases back.
func (c *Client) getManyToTheEnd(ctx context.Context, b budget, q query, keys []string) ([]*pb.GetResponse, error) {
	if ctx.Err() != nil {
		return nil, contextError(ctx)
	}
	type result struct {
		responses []*pb.GetResponse
		err       error
	}
	results := make(chan result)
	go func() {
		responses, err := c.getMany(context.WithoutCancel(ctx), b, q, keys)
		select {
		case results <- result{responses, err}:
		case <-ctx.Done():
			c.giveBack(q.namespace, leasesIn(keys, responses))
		}
	}()
	select {
	case r := <-results:
		return r.responses, r.err
	case <-ctx.Done():
		return nil, contextError(ctx)
	}
}

// loadLeased loads the keys whose replies have a lease, and caches their values.
func (l *loading[T]) loadLeased(ctx context.Context, keys []string, responses []*pb.GetResponse) error {
	held := leasesIn(keys, responses)
	if len(held) == 0 {
		return nil
	}
	var leasedKeys []string
	var leased []*pb.GetResponse
	for i, key := range keys {
		if held[key] != nil {
			leasedKeys, leased = append(leasedKeys, key), append(leased, responses[i])
		}
	}
	renewing, stopRenewing := context.WithCancel(ctx)
	go l.client.renew(renewing, l.name, held, time.Duration(leased[0].LeaseTtlMs)*time.Millisecond)
	var fills []*pb.FillRequest
	// This is deferred so that a loader which panics passes its leases on too.
	defer func() {
		stopRenewing()
		done := make(chan error, 1)
		go func() {
			if fills == nil {
				done <- l.client.sendBack(l.name, held)
			} else {
				done <- l.client.fill(l.name, held, fills)
			}
		}()
		select {
		case err := <-done:
			l.sidecarError = cmp.Or(l.sidecarError, err)
		case <-ctx.Done():
		}
	}()
	fills, err := l.load(ctx, leasedKeys)
	if err == nil || ctx.Err() != nil {
		return err
	}
	for i, response := range leased {
		if !isFound(response) || l.take(leasedKeys[i], response.Value) != nil {
			return err
		}
	}
	l.client.warn("a refresh failed; serving what is cached", l.name, err)
	return nil
}

// renew ignores errors: a lease that runs out only means that the value is not cached.
func (c *Client) renew(ctx context.Context, namespace string, held leases, leaseTTL time.Duration) {
	request := &pb.RenewLeasesRequest{Namespace: namespace, Leases: held}
	for sleep(ctx, leaseTTL/renewalsPerLease) {
		_ = c.call(ctx, c.usualBudget(), func(ctx context.Context, conn *connection) error {
			_, err := conn.stub.RenewLeases(ctx, request)
			return err
		})
	}
}

// fill caches what was loaded, and warns of a failure. The caller has its values either way, so the
// request's error is only for the counts.
func (c *Client) fill(namespace string, held leases, fills []*pb.FillRequest) error {
	refusal, err := c.sendFills(namespace, held, fills)
	if cause := cmp.Or(err, refusal); cause != nil {
		c.warn("a load was not cached", namespace, cause)
	}
	if errors.Is(err, ErrInvalidRequest) {
		c.giveBack(namespace, held) // A malformed fill has left the leases with this client.
	}
	return err
}

// giveBack lets the next waiters load. If it fails, they wait until the leases run out.
func (c *Client) giveBack(namespace string, held leases) { _ = c.sendBack(namespace, held) }

func (c *Client) sendBack(namespace string, held leases) (err error) {
	var fills []*pb.FillRequest
	for key := range held {
		fills = append(fills, &pb.FillRequest{Key: key, Result: failed(codes.Unknown, "the loader gave its lease back")})
	}
	if len(fills) > 0 {
		_, err = c.sendFills(namespace, held, fills)
	}
	return err
}

// sendFills returns why one of the fills was refused, and the request's own error.
func (c *Client) sendFills(namespace string, held leases, fills []*pb.FillRequest) (refusal, err error) {
	b := budget{timeout: c.options.Timeout, canFallBack: true}
	named := map[string]bool{}
	err = c.callInOrder(c.lifetime, b, func(ctx context.Context, conn *connection) error {
		for i, fill := range fills {
			fill.Lease = held[fill.Key]
			fits := conn.limits.fit(1, sizeOfMessage(fill))
			if (valueBytes(fill) > conn.limits.ofValue(namespace) || !fits) && !named[fill.Key] {
				c.warnOfSize(namespace, c.countTooLarge(namespace, fill, conn.limits))
				named[fill.Key] = true
			}
			// One that fits is still sent, for the callers that wait for it.
			if !fits {
				fills[i] = reportOf(namespace, fill, fill.Lease)
			}
		}
		for part := range split(fills, conn.limits, sizeOfMessage) {
			response, err := conn.stub.FillMany(ctx, &pb.FillManyRequest{Namespace: namespace, Fills: part})
			if err != nil {
				return err
			}
			for i, result := range response.Results {
				if result.Failure.GetCode() != 0 && !named[part[i].Key] {
					refusal = errorOf(result.Failure)
				}
			}
		}
		return nil
	})
	return refusal, err
}

func failed(code codes.Code, message string) *pb.FillRequest_Failure {
	return &pb.FillRequest_Failure{Failure: &pb.Failure{Code: int32(code), Message: message}}
}

func sizeOfMessage[M proto.Message](message M) int { return proto.Size(message) }
