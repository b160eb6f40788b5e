package pannier

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"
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

	fromWriter, authoritative bool
}

// An Option says how Set or GetOrLoad caches a value.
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

func (t *terms) apply(options []Option) {
	for _, option := range options {
		option(t)
	}
}

func (t *terms) record(value []byte) (*pb.CacheRecord, error) {
	if t.ttl < 0 {
		return nil, fmt.Errorf("%w: a TTL is positive, not %s", ErrInvalidRequest, t.ttl)
	}
	ttlMs := (uint64(t.ttl) + uint64(time.Millisecond) - 1) / uint64(time.Millisecond)
	tags := slices.Compact(slices.Sorted(slices.Values(t.tags)))
	record := &pb.CacheRecord{Value: value, Tags: tags, TtlMs: ttlMs, Version: t.version, NoStore: t.noStore}
	return record, checkText(tags...)
}

// A SetResult is what came of a Set.
type SetResult struct {
	// Applied is false if the value was not cached, because it may be older than a known change.
	Applied bool
	// ConsistencyToken is for [WithConsistencyToken], on any pod.
	ConsistencyToken string
}

// Set writes a key, as the namespace's write mode says. A Set that is neither carried out nor
// refused is kept as an invalidation, since its key may hold an old copy. An original stays.
func (n *Namespace[T]) Set(ctx context.Context, key string, value T, options ...Option) (SetResult, error) {
	if err := checkText(n.name, key); err != nil {
		return SetResult{}, err
	}
	data, err := n.encode(value)
	if err != nil {
		return SetResult{}, err
	}
	var t terms
	t.apply(options)
	record, err := t.record(data)
	if err != nil || n.client.isOff() {
		return SetResult{}, err
	}
	response, err := n.client.set(ctx, &pb.SetRequest{
		Namespace: n.name, Key: key, Record: record,
		AsOf: t.asOf, FromWriter: t.fromWriter, Authoritative: t.authoritative,
	})
	return SetResult{response.GetApplied(), response.GetConsistencyToken()}, err
}

func (c *Client) set(ctx context.Context, request *pb.SetRequest) (response *pb.SetResponse, err error) {
	c.localLoads.forget()
	err = c.callInOrder(ctx, c.options.Timeout, func(ctx context.Context, conn *connection) (err error) {
		var reached peer.Peer
		response, err = invoke(ctx, conn.stub.Set, request, grpc.Peer(&reached))
		if errors.Is(err, errBroken) && reached.Addr != nil {
			// It may have been carried out, and a second Set could undo someone's later write.
			return c.unreachable(err)
		}
		return err
	})
	if err != nil && !isRefusal(err) {
		where := scope{namespace: request.Namespace, copiesOnly: true}
		err = c.keep(where, Invalidation{Keys: []string{request.Key}}, nil, err)
	}
	return response, err
}
