package pannier

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"

	pb "pannier/v1"
)

// terms say how a value is cached.
type terms struct {
	tags    []string
	ttl     time.Duration
	version uint64
	asOf    uint64
	noStore bool

	exactTTL, fromWriter, authoritative bool
}

// Forever is the TTL of a value that never expires, though it can still be evicted.
const Forever time.Duration = math.MaxInt64

// An Option says how a write or a load caches a value.
type Option func(*terms)

// Tags adds tags, so that invalidating any of them invalidates the value.
func Tags(tags ...string) Option { return func(t *terms) { t.tags = append(t.tags, tags...) } }

// TTL overrides the namespace's, unless it is 0. Of several, the shortest counts.
func TTL(ttl time.Duration) Option {
	return func(t *terms) {
		if ttl != 0 && (t.ttl == 0 || ttl < t.ttl) {
			t.ttl = ttl
		}
	}
}

// ExactTTL makes the TTL a contract: it has no jitter, and the value is neither refreshed early nor
// served stale. [Authoritative] implies it.
func ExactTTL() Option { return func(t *terms) { t.exactTTL = true } }

// Version gives the source's own version of the value, which grows with each change to the key.
func Version(version uint64) Option { return func(t *terms) { t.version = version } }

// NoStore answers the callers that wait for a load, but caches nothing.
func NoStore() Option { return func(t *terms) { t.noStore = true } }

// AsOf takes [Reply.AsOf] from the miss that came before the value was read from its source. The
// value is then cached unless its key, tags or namespace have changed since.
func AsOf(moment uint64) Option { return func(t *terms) { t.asOf = moment } }

// FromWriter goes with [AsOf] when the caller may have changed the source. A Set that is refused
// then invalidates the key, since what is cached may be older than its value.
func FromWriter() Option { return func(t *terms) { t.fromWriter = true } }

// Authoritative says that a Set's value is the truth itself, as a session is, so no earlier
// invalidation refuses it. It does not go with [AsOf].
func Authoritative() Option { return func(t *terms) { t.authoritative = true } }

func termsOf(options []Option) *terms {
	t := &terms{}
	t.apply(options)
	return t
}

func (t *terms) apply(options []Option) {
	for _, option := range options {
		option(t)
	}
}

func (t *terms) record(value []byte) (*pb.CacheRecord, error) {
	ttlMs, noExpiry, err := expiryOf(t.ttl)
	tags := slices.Compact(slices.Sorted(slices.Values(t.tags)))
	return &pb.CacheRecord{
		Value: value, Tags: tags, Version: t.version, NoStore: t.noStore,
		TtlMs: ttlMs, NoExpiry: noExpiry, ExactTtl: t.exactTTL,
	}, cmp.Or(err, checkText(tags...))
}

// expiryOf gives a TTL as the API has it, rounded up.
func expiryOf(ttl time.Duration) (ttlMs uint64, noExpiry bool, err error) {
	if ttl < 0 {
		return 0, false, fmt.Errorf("%w: a TTL is positive, not %s", ErrInvalidRequest, ttl)
	} else if ttl == Forever {
		return 0, true, nil
	}
	return (uint64(ttl) + uint64(time.Millisecond) - 1) / uint64(time.Millisecond), false, nil
}

// A SetResult is what came of a Set.
type SetResult struct {
	// Applied is false if the value was not cached, because it may be older than a known change.
	Applied bool
	// ConsistencyToken is for [WithConsistencyToken], on any pod.
	ConsistencyToken string
}

// Set writes a key, as the namespace's write mode says. A Set that is neither carried out nor
// refused is kept as an invalidation, since its key may hold an old copy. An original stays, and a
// reader's Set, which has [AsOf] alone, is not kept.
func (n *Namespace[T]) Set(ctx context.Context, key string, value T, options ...Option) (SetResult, error) {
	c, t := n.client, termsOf(options)
	request, err := n.setRequest(key, value, t)
	if err != nil || c.isOff() {
		return SetResult{}, err
	}
	response, err := once(ctx, c, pb.CacheServiceClient.Set, request)
	if err != nil && !isRefusal(err) {
		n.doubt([]string{key}, t, err)
	}
	return resultOf(response), c.counts.addError(c.explain(ctx, n.name, request, err))
}

// SetMany is a Set of each key, in as few requests as the sidecar's limits allow. If some keys
// fail, a [*PartialError] comes with the others' results.
func (n *Namespace[T]) SetMany(ctx context.Context, values map[string]T, options ...Option) (map[string]SetResult, error) {
	c, t := n.client, termsOf(options)
	if _, err := t.record(nil); err != nil {
		return nil, err
	}
	results, failures := make(map[string]SetResult, len(values)), map[string]error{}
	var requests []*pb.SetRequest
	for key, value := range values {
		if request, err := n.setRequest(key, value, t); err != nil {
			failures[key] = err
		} else {
			requests = append(requests, request)
		}
	}
	err := c.setAll(ctx, requests, func(key string, response *pb.SetResponse, err error) {
		if err != nil {
			failures[key] = err
		} else {
			results[key] = resultOf(response)
		}
	})
	var doubtful []string
	var cause error
	for _, request := range requests {
		_, isDone := results[request.Key]
		if failure := cmp.Or(failures[request.Key], err); !isDone && !isRefusal(failure) {
			doubtful, cause = append(doubtful, request.Key), failure
		}
	}
	if len(doubtful) > 0 {
		n.doubt(doubtful, t, cause)
	}
	if err != nil {
		return nil, c.counts.addError(err)
	}
	return results, c.counts.addError(partialError(failures))
}

func (n *Namespace[T]) setRequest(key string, value T, t *terms) (*pb.SetRequest, error) {
	record, err := n.recordOf(key, value, t)
	return &pb.SetRequest{
		Namespace: n.name, Key: key, Record: record,
		AsOf: t.asOf, FromWriter: t.fromWriter, Authoritative: t.authoritative,
	}, err
}

func (n *Namespace[T]) recordOf(key string, value T, t *terms) (*pb.CacheRecord, error) {
	if err := checkText(n.name, key); err != nil {
		return nil, err
	}
	data, err := n.encode(value)
	if err != nil {
		return nil, err
	}
	return t.record(data)
}

// doubt ends the copies that Sets which failed may have left old. A reader has changed nothing.
func (n *Namespace[T]) doubt(keys []string, t *terms, cause error) {
	if t.asOf == 0 || t.fromWriter {
		// Copies always find room, so the error has nothing to add.
		_ = n.client.keep(scope{namespace: n.name, copiesOnly: true}, Invalidation{Keys: keys}, nil, cause)
	}
}

// setAll passes each Set's outcome to take, until a request fails.
func (c *Client) setAll(ctx context.Context, requests []*pb.SetRequest, take func(string, *pb.SetResponse, error)) error {
	if len(requests) == 0 || c.isOff() {
		for _, request := range requests {
			take(request.Key, nil, nil)
		}
		return nil
	}
	limits, err := c.limits(ctx, c.usualBudget())
	if err != nil {
		return err
	}
	for part := range split(requests, limits, sizeOfMessage) {
		if !limits.fit(1, sizeOfMessage(part[0])) {
			c.report(ctx, part[0].Namespace, part[0])
			take(part[0].Key, nil, c.countTooLarge(part[0].Namespace, part[0], limits))
			continue
		}
		response, err := once(ctx, c, pb.CacheServiceClient.SetMany, &pb.SetManyRequest{Namespace: part[0].Namespace, Sets: part})
		if hasCode(err, codes.Unimplemented) {
			err = c.setEach(ctx, part, take)
		}
		if err != nil {
			return err
		}
		for i, result := range response.GetResults() {
			if result.Failure.GetCode() != 0 {
				take(part[i].Key, nil, c.explain(ctx, part[i].Namespace, part[i], errorOf(result.Failure)))
			} else {
				take(part[i].Key, result, nil)
			}
		}
	}
	return nil
}

// setEach is for a 0.2.0 sidecar, which has no SetMany.
func (c *Client) setEach(ctx context.Context, requests []*pb.SetRequest, take func(string, *pb.SetResponse, error)) error {
	for _, request := range requests {
		response, err := once(ctx, c, pb.CacheServiceClient.Set, request)
		if _, wasAnswered := errors.AsType[*StatusError](err); err != nil && !wasAnswered {
			return err
		}
		take(request.Key, response, c.explain(ctx, request.Namespace, request, err))
	}
	return nil
}

func resultOf(response *pb.SetResponse) SetResult {
	return SetResult{response.GetApplied(), response.GetConsistencyToken()}
}

// Add stores a value only if its key is absent, and says whether it did. It takes [Tags] and [TTL].
//
// Add, Increment, Touch and Delete are for a namespace with no origin, and are atomic across the
// fleet. None is ever repeated or kept: after an error, it was carried out once or not at all.
func (n *Namespace[T]) Add(ctx context.Context, key string, value T, options ...Option) (added bool, err error) {
	t := termsOf(options)
	if t.asOf != 0 || t.fromWriter {
		return false, fmt.Errorf("%w: Add takes neither AsOf nor FromWriter", ErrInvalidRequest)
	}
	record, err := n.recordOf(key, value, t)
	if err != nil || n.client.isOff() {
		return err == nil, err
	}
	request := &pb.AddRequest{Namespace: n.name, Key: key, Record: record}
	response, err := once(ctx, n.client, pb.CacheServiceClient.Add, request)
	return response.GetAdded(), n.client.counts.addError(n.client.explain(ctx, n.name, request, err))
}

// Increment adds to a counter, which is stored as decimal text, and returns its new value. An
// absent key starts from 0 and gets the ttl, where 0 is the namespace's. One that exists keeps its
// time of expiry. See [Namespace.Add].
func (n *Namespace[T]) Increment(ctx context.Context, key string, delta int64, ttl time.Duration) (int64, error) {
	ttlMs, noExpiry, err := expiryOf(ttl)
	if err := cmp.Or(err, checkText(n.name, key)); err != nil {
		return 0, err
	} else if n.client.isOff() {
		return delta, nil
	}
	request := &pb.IncrementRequest{Namespace: n.name, Key: key, Delta: delta, Create: true, TtlMs: ttlMs, NoExpiry: noExpiry}
	response, err := once(ctx, n.client, pb.CacheServiceClient.Increment, request)
	return response.GetValue(), n.client.counts.addError(err)
}

// IncrementExisting is Increment that leaves an absent key absent.
func (n *Namespace[T]) IncrementExisting(ctx context.Context, key string, delta int64) (count int64, existed bool, err error) {
	if err := checkText(n.name, key); err != nil || n.client.isOff() {
		return 0, false, err
	}
	request := &pb.IncrementRequest{Namespace: n.name, Key: key, Delta: delta}
	response, err := once(ctx, n.client, pb.CacheServiceClient.Increment, request)
	return response.GetValue(), response.GetExisted(), n.client.counts.addError(err)
}

// Touch makes a key expire ttl from now, where 0 is the namespace's TTL, and says whether it had a
// value. See [Namespace.Add].
func (n *Namespace[T]) Touch(ctx context.Context, key string, ttl time.Duration) (existed bool, err error) {
	ttlMs, noExpiry, err := expiryOf(ttl)
	if err := cmp.Or(err, checkText(n.name, key)); err != nil || n.client.isOff() {
		return false, err
	}
	request := &pb.TouchRequest{Namespace: n.name, Key: key, TtlMs: ttlMs, NoExpiry: noExpiry}
	response, err := once(ctx, n.client, pb.CacheServiceClient.Touch, request)
	return response.GetExisted(), n.client.counts.addError(err)
}

// A Deletion names the key of a [Namespace.Delete]. It is a struct so that no call can mistake
// Delete for an invalidation of keys. After a change to your database, call [Namespace.Invalidate],
// which is kept until it gets through.
type Deletion struct{ Key string }

// Delete ends a key's value, and says whether it had one. Of many Deletes of one value, exactly one
// says so. See [Namespace.Add].
func (n *Namespace[T]) Delete(ctx context.Context, deletion Deletion) (existed bool, err error) {
	if err := checkText(n.name, deletion.Key); err != nil || n.client.isOff() {
		return false, err
	}
	request := &pb.DeleteRequest{Namespace: n.name, Key: deletion.Key}
	response, err := once(ctx, n.client, pb.CacheServiceClient.Delete, request)
	return response.GetExisted(), n.client.counts.addError(err)
}

// once makes a write that reaches a sidecar at most once, since a second could undo a later one.
func once[Request, Response any](
	ctx context.Context, c *Client,
	method func(pb.CacheServiceClient, context.Context, Request, ...grpc.CallOption) (Response, error),
	request Request,
) (response Response, err error) {
	c.localLoads.forget()
	err = c.callInOrder(ctx, c.usualBudget(), func(ctx context.Context, conn *connection) (err error) {
		var reached peer.Peer
		response, err = method(conn.stub, ctx, request, grpc.Peer(&reached))
		if errors.Is(err, errBroken) && reached.Addr != nil {
			return c.unreachable(err)
		}
		return err
	})
	return response, err
}
