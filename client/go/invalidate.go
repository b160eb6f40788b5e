package pannier

import (
	"context"
	"errors"
	"fmt"
	"slices"

	pb "pannier/v1"
)

// An Invalidation names what to remove from every tier of every sidecar.
type Invalidation struct {
	Keys []string
	// Tags removes every value that has any of them.
	Tags []string
	// All removes the whole namespace.
	All bool
	// MinVersions keeps any of Keys from being cached below a version, even if an origin lags.
	MinVersions map[string]uint64
	// WaitForFleet returns only when no sidecar can still serve the old values.
	WaitForFleet bool
}

// A Receipt is the result of an invalidation. Its lists are filled only with WaitForFleet.
type Receipt struct {
	// ConsistencyToken is for [WithConsistencyToken], on any pod.
	ConsistencyToken                            string
	Confirmed, TrustExpired, UnconfirmedRegions []string
}

// Invalidate succeeds when the sidecar has recorded the change. After any error but
// [ErrInvalidRequest], a cancelled context included, the client keeps it and sends it later,
// unless the error says that it was not kept.
func (n *Namespace[T]) Invalidate(ctx context.Context, change Invalidation) (Receipt, error) {
	if err := change.check(n.name); err != nil {
		return Receipt{}, err
	}
	c := n.client
	response, err := c.sendOrKeep(ctx, c.usualBudget(), scope{namespace: n.name}, change)
	if response == nil {
		return Receipt{}, c.counts.addError(err)
	}
	return Receipt{
		response.ConsistencyToken, response.Confirmed, response.TrustExpired, response.UnconfirmedRegions,
	}, nil
}

// sendOrKeep returns no response if it fails, or if there is nothing to send.
func (c *Client) sendOrKeep(
	ctx context.Context, b budget, where scope, change Invalidation,
) (*pb.InvalidateResponse, error) {
	entries := change.entries(where)
	if len(entries) == 0 || c.isOff() {
		return nil, nil
	}
	c.localLoads.forget()
	response, heldBy, err := c.invalidate(ctx, b, entries, change.WaitForFleet)
	if errors.Is(err, ErrInvalidRequest) {
		return nil, err
	} else if err != nil {
		return nil, c.keep(where, change, heldBy, err)
	}
	return response, nil
}

// invalidate also returns the connection whose sidecar applied every part, if Redis failed.
func (c *Client) invalidate(
	ctx context.Context, b budget, entries []*entry, waitForFleet bool,
) (response *pb.InvalidateResponse, heldBy *connection, unrecorded error) {
	limits, err := c.limits(ctx, b)
	if err != nil {
		return nil, nil, err
	}
	parts := slices.Collect(split(entries, limits, sizeOfEntry))
	for i, part := range parts {
		err := c.call(ctx, b, func(ctx context.Context, conn *connection) (err error) {
			if i == 0 {
				heldBy = conn
			} else if conn != heldBy {
				heldBy = nil
			}
			request := requestFor(part)
			// The log is applied in order, so confirming the last part confirms them all.
			request.WaitForFleet = waitForFleet && i == len(parts)-1
			response, err = conn.invalidate(ctx, request)
			return err
		})
		if errors.Is(err, ErrUnavailable) && !errors.Is(err, ErrUnreachable) {
			unrecorded = err // Without Redis each part still holds on this pod, so the rest go too.
		} else if err != nil {
			return nil, nil, err
		}
	}
	return response, heldBy, unrecorded
}

func (conn *connection) invalidate(ctx context.Context, request *pb.InvalidateRequest) (*pb.InvalidateResponse, error) {
	if sizeOfMessage(request) > conn.limits.bytes {
		return nil, fmt.Errorf("%w: a key or tag is past limits.max_message_bytes", ErrInvalidRequest)
	}
	return conn.stub.Invalidate(ctx, request)
}

// requestFor takes entries of one scope.
func requestFor(entries []*entry) *pb.InvalidateRequest {
	request := &pb.InvalidateRequest{
		Namespace: entries[0].namespace, CopiesOnly: entries[0].copiesOnly, MinVersions: map[string]uint64{},
	}
	for _, e := range entries {
		switch e.kind {
		case keyTarget:
			request.Keys = append(request.Keys, e.text)
		case tagTarget:
			request.Tags = append(request.Tags, e.text)
		case namespaceTarget:
			request.All = true
		}
		if e.minVersion > 0 {
			request.MinVersions[e.text] = e.minVersion
		}
	}
	return request
}

// sizeOfEntry counts a key twice if it is also among the minimum versions.
func sizeOfEntry(e *entry) int {
	if e.minVersion > 0 {
		return 2 * len(e.text)
	}
	return len(e.text)
}

func (change Invalidation) check(namespace string) error {
	if len(change.MinVersions) > 0 {
		keys := slices.Sorted(slices.Values(change.Keys))
		for key := range change.MinVersions {
			if _, ok := slices.BinarySearch(keys, key); !ok {
				return fmt.Errorf("%w: MinVersions names a key that is not in Keys", ErrInvalidRequest)
			}
		}
	}
	return checkText(slices.Concat(change.Keys, change.Tags, []string{namespace})...)
}

func (change Invalidation) entries(where scope) []*entry {
	var entries []*entry
	for _, key := range change.Keys {
		entries = append(entries, &entry{target{where, keyTarget, key}, change.MinVersions[key]})
	}
	for _, tag := range change.Tags {
		entries = append(entries, &entry{target: target{where, tagTarget, tag}})
	}
	if change.All {
		entries = append(entries, &entry{target: target{where, namespaceTarget, ""}})
	}
	return entries
}
