package pannier

import (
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
	response := n.nearHit(ctx, key)
	if response == nil {
		request := &pb.GetRequest{Namespace: n.name, Key: key}
		if response, err = n.client.get(ctx, request, n.client.options.Timeout); err != nil {
			return reply, err
		}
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
	found, failures := make(map[string]T, len(keys)), map[string]error{}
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
	for _, key := range keys {
		if response := n.nearHit(ctx, key); response != nil {
			take(key, response)
		} else {
			missing = append(missing, key)
		}
	}
	if len(missing) > 0 {
		if err := n.client.getAll(ctx, n.name, missing, take); err != nil {
			return nil, err
		}
	}
	return found, partialError(failures)
}

func (n *Namespace[T]) nearHit(ctx context.Context, key string) *pb.GetResponse {
	if tokenOf(ctx) != "" {
		return nil
	}
	return n.client.near.hit(fullKey{n.name, key})
}

func (c *Client) get(
	ctx context.Context, request *pb.GetRequest, timeout time.Duration,
) (response *pb.GetResponse, err error) {
	name, askedAt := fullKey{request.Namespace, request.Key}, time.Now()
	request.ConsistencyToken = tokenOf(ctx)
	if err := checkText(name.namespace, name.key, request.ConsistencyToken); err != nil {
		return nil, err
	}
	if c.isOff() {
		return &pb.GetResponse{Outcome: pb.Outcome_OUTCOME_MISS}, nil
	}
	if request.WantReuse = c.options.NearCacheBytes > 0; request.WantReuse {
		request.NearHits, request.OtherNearHits = c.near.takeHits(name), c.near.takeOtherHits(name.namespace)
	}
	err = c.callInOrder(ctx, timeout, func(ctx context.Context, conn *connection) (err error) {
		if response, err = conn.reads.get(ctx, request); err == nil {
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
	if err := checkText(append(slices.Clip(keys), namespace, tokenOf(ctx))...); err != nil || c.isOff() {
		return err
	}
	limits, err := c.limits(ctx)
	if err != nil {
		return err
	}
	for batch := range split(keys, limits, lengthOf) {
		for len(batch) > 0 {
			responses, err := c.getMany(ctx, namespace, batch)
			if err != nil {
				return err
			}
			// Asking again helps only if some key is out of the way.
			anyFit := slices.ContainsFunc(responses, didFit)
			var again []string
			for i, response := range responses {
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

func (c *Client) getMany(ctx context.Context, namespace string, keys []string) (results []*pb.GetResponse, err error) {
	request := &pb.GetManyRequest{Namespace: namespace, Keys: keys, ConsistencyToken: tokenOf(ctx)}
	if request.WantReuse = c.options.NearCacheBytes > 0; request.WantReuse {
		request.OtherNearHits = c.near.takeOtherHits(namespace)
		for _, key := range keys {
			request.NearHits = append(request.NearHits, c.near.takeHits(fullKey{namespace, key}))
		}
	}
	askedAt := time.Now()
	err = c.callInOrder(ctx, c.options.Timeout, func(ctx context.Context, conn *connection) error {
		response, err := invoke(ctx, conn.stub.GetMany, request)
		results = response.GetResults()
		for i, result := range results {
			c.near.keep(fullKey{namespace, keys[i]}, result, conn.stamps, askedAt)
		}
		return err
	})
	return results, err
}

func isFound(response *pb.GetResponse) bool { return response.Outcome == pb.Outcome_OUTCOME_FOUND }

func didFit(response *pb.GetResponse) bool { return !response.Failure.GetDidNotFit() }
