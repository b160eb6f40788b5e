package pannier

import (
	"cmp"
	"context"
	"slices"
	"time"

	pb "pannier/v1"
)

// A Namespace reads and writes the values of one of the sidecar's namespaces, through a codec.
type Namespace[T any] struct {
	client *Client
	name   string
	codec  Codec[T]
}

// NewNamespace makes no request, and costs next to nothing.
func NewNamespace[T any](client *Client, name string, codec Codec[T]) *Namespace[T] {
	return &Namespace[T]{client, name, codec}
}

// A Reply is all that a read learns.
type Reply[T any] struct {
	Value T
	// Found is false if the source has no such key, or if nothing is cached and there is no origin.
	Found bool
	// Stale marks a value that one of the namespace's stale_* settings allowed.
	Stale bool
	// Version is the source's own, or 0.
	Version uint64
	// AsOf is the moment of a miss. Pass it to the Set that follows, with [AsOf].
	AsOf uint64
	// Unsure marks a miss for which the sidecar could not ask Redis. The key may have a value.
	Unsure bool
}

type tokenKey struct{}

// WithConsistencyToken makes reads with the context no older than the change that gave the token.
func WithConsistencyToken(ctx context.Context, token string) context.Context {
	return context.WithValue(ctx, tokenKey{}, token)
}

func tokenOf(ctx context.Context) string {
	token, _ := ctx.Value(tokenKey{}).(string)
	return token
}

// Get returns the key's value, and whether there is one.
func (n *Namespace[T]) Get(ctx context.Context, key string) (value T, found bool, err error) {
	reply, err := n.Read(ctx, key)
	return reply.Value, reply.Found, err
}

// Read is Get with the full reply.
func (n *Namespace[T]) Read(ctx context.Context, key string) (reply Reply[T], err error) {
	c, response := n.client, n.nearCopy(ctx, key)
	if response != nil {
		c.counts.addNearHit(response)
	} else if err := checkRead(ctx, n.name, key); err != nil || c.isOff() {
		return reply, err
	} else if response, err = c.get(ctx, c.usualBudget(), query{namespace: n.name}, key); err != nil {
		return reply, c.counts.addError(err)
	} else if isAnswered(response) {
		c.counts.sidecarHits.Add(1)
	}
	if isFound(response) {
		if reply.Value, err = n.decode(response.Value); err != nil {
			return Reply[T]{}, err
		}
	}
	return Reply[T]{
		reply.Value, isFound(response), response.Stale, response.Version, response.AsOf, response.Unsure,
	}, nil
}

// GetMany returns the keys that were found. If some fail, a [*PartialError] comes with the rest.
func (n *Namespace[T]) GetMany(ctx context.Context, keys []string) (map[string]T, error) {
	c, found, failures := n.client, make(map[string]T, len(keys)), map[string]error{}
	take := func(key string, response *pb.GetResponse) {
		switch response.Outcome {
		case pb.Outcome_OUTCOME_FAILED:
			failures[key] = errorOf(response.Failure)
		case pb.Outcome_OUTCOME_FOUND:
			if value, err := n.decode(response.Value); err != nil {
				failures[key] = err
			} else {
				found[key] = value
			}
		}
	}
	var missing []string
	for _, key := range distinct(keys) {
		if response := n.nearCopy(ctx, key); response != nil {
			c.counts.addNearHit(response)
			take(key, response)
		} else {
			missing = append(missing, key)
		}
	}
	if len(missing) > 0 {
		if err := c.getAll(ctx, n.name, missing, take); err != nil {
			return nil, c.counts.addError(err)
		}
	}
	return found, c.counts.addError(partialError(failures))
}

// nearCopy returns nil unless the near cache may answer this caller.
func (n *Namespace[T]) nearCopy(ctx context.Context, key string) *pb.GetResponse {
	if tokenOf(ctx) != "" {
		return nil
	}
	return n.client.near.hit(fullKey{n.name, key})
}

// A query is what a read asks of each of its keys.
type query struct {
	namespace   string
	wantLease   bool
	when        pb.WhenLoading
	undecodable []uint32
}

// wantsReuse is false for a read that passes over values, since its reply may suit no other caller.
func (c *Client) wantsReuse(q query) bool {
	return c.options.NearCacheBytes > 0 && len(q.undecodable) == 0
}

func (c *Client) get(ctx context.Context, b budget, q query, key string) (response *pb.GetResponse, err error) {
	name, askedAt := fullKey{q.namespace, key}, time.Now()
	request := &pb.GetRequest{
		Namespace: q.namespace, Key: key, ConsistencyToken: tokenOf(ctx),
		WantLease: q.wantLease, WhenLoading: q.when, Undecodable: q.undecodable,
	}
	if request.WantReuse = c.wantsReuse(q); request.WantReuse {
		request.NearHits, request.OtherNearHits = c.near.takeHits(name), c.near.takeOtherHits(name.namespace)
	}
	err = c.callInOrder(ctx, b, func(ctx context.Context, conn *connection) (err error) {
		if response, err = conn.reads.get(ctx, request, c.options.Tracing.traceparent(ctx)); err == nil {
			c.near.keep(name, response, conn.stamps, askedAt)
		}
		return err
	})
	return response, err
}

// getAll splits the keys to fit the sidecar's limits on requests and replies.
func (c *Client) getAll(
	ctx context.Context, namespace string, keys []string, take func(string, *pb.GetResponse),
) error {
	if err := checkRead(ctx, namespace, keys...); err != nil || c.isOff() {
		return err
	}
	limits, err := c.limits(ctx, c.usualBudget())
	if err != nil {
		return err
	}
	for batch := range split(keys, limits, lengthOf) {
		for len(batch) > 0 {
			responses, err := c.getMany(ctx, c.usualBudget(), query{namespace: namespace}, batch)
			if err != nil {
				return err
			}
			// Asking again helps only if some key is out of the way.
			anyFit := slices.ContainsFunc(responses, didFit)
			var again []string
			for i, response := range responses {
				if isAnswered(response) {
					c.counts.sidecarHits.Add(1)
				}
				if anyFit && !didFit(response) {
					again = append(again, batch[i])
				} else {
					take(batch[i], response)
				}
			}
			batch = again
		}
	}
	return nil
}

func (c *Client) getMany(ctx context.Context, b budget, q query, keys []string) (results []*pb.GetResponse, err error) {
	request := &pb.GetManyRequest{
		Namespace: q.namespace, Keys: keys, ConsistencyToken: tokenOf(ctx),
		WantLease: q.wantLease, WhenLoading: q.when, Undecodable: q.undecodable,
	}
	if request.WantReuse = c.wantsReuse(q); request.WantReuse {
		request.OtherNearHits = c.near.takeOtherHits(q.namespace)
		for _, key := range keys {
			request.NearHits = append(request.NearHits, c.near.takeHits(fullKey{q.namespace, key}))
		}
	}
	askedAt := time.Now()
	err = c.callInOrder(ctx, b, func(ctx context.Context, conn *connection) error {
		response, err := conn.stub.GetMany(ctx, request)
		results = response.GetResults()
		for i, result := range results {
			c.near.keep(fullKey{q.namespace, keys[i]}, result, conn.stamps, askedAt)
			if result.Failure.GetIsStopping() {
				c.retire(conn)
			}
		}
		return err
	})
	return results, err
}

func checkRead(ctx context.Context, namespace string, keys ...string) error {
	return cmp.Or(checkText(namespace, tokenOf(ctx)), checkText(keys...))
}

// distinct returns each key once, in the order of their first places.
func distinct(keys []string) []string {
	seen := make(map[string]bool, len(keys))
	return slices.DeleteFunc(slices.Clone(keys), func(key string) bool {
		wasSeen := seen[key]
		seen[key] = true
		return wasSeen
	})
}

func isFound(response *pb.GetResponse) bool { return response.Outcome == pb.Outcome_OUTCOME_FOUND }

// isAnswered tells whether a reply has a value, or says that the source has none.
func isAnswered(response *pb.GetResponse) bool {
	return isFound(response) || response.Outcome == pb.Outcome_OUTCOME_NOT_FOUND
}

func didFit(response *pb.GetResponse) bool { return !response.Failure.GetDidNotFit() }
