package pannier

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
)

const (
	// pollInterval is how often a client that keeps invalidations looks for its sidecar.
	pollInterval = 50 * time.Millisecond
	// repeatInterval is how often it repeats what a sidecar could not record in Redis. Each repeat
	// makes that sidecar load again.
	repeatInterval = 2 * time.Second
	// lastTry is how long Close waits for the sidecar.
	lastTry = 2 * time.Second

	notKept = "an invalidation was not kept, since too many are waiting: the namespace's copies " +
		"will be dropped instead, but an original that it named may stay"
)

// keep takes an invalidation that may not have been recorded. Whoever is about to read sends it
// first, and a goroutine sends it if nobody does. It returns the call's error, which says so if the
// invalidation found no room.
func (c *Client) keep(where scope, change Invalidation, heldBy *connection, err error) error {
	added := c.backlog.add(change.entries(where), heldBy)
	if added.needsWatcher {
		go c.watchBacklog()
	}
	// The backlog comes first, so that a read which starts from here on cannot bring a copy back.
	if change.All || len(change.Tags) > 0 {
		c.near.clear()
	} else {
		c.near.drop(where.namespace, change.Keys)
	}
	c.localLoads.forget()
	if added.needsWarning {
		c.warn(notKept, where.namespace, err)
	}
	if !added.foundRoom {
		return fmt.Errorf("%w; in %q, %s", err, where.namespace, notKept)
	}
	return err
}

func (c *Client) watchBacklog() {
	repeatedAt := time.Now()
	for sleep(c.lifetime, pollInterval) && !c.backlog.stopWatching() {
		_ = c.callInOrder(c.lifetime, c.options.Timeout, func(ctx context.Context, conn *connection) error {
			if time.Since(repeatedAt) < repeatInterval {
				return nil
			}
			defer func() { repeatedAt = time.Now() }()
			return c.resend(ctx, conn, c.backlog.list(conn, true))
		})
	}
}

// sendBacklog returns nil when the sidecar has applied all that was kept before the call.
func (c *Client) sendBacklog(ctx context.Context, conn *connection) error {
	needed := c.backlog.changes.Load()
	if conn.backlogSent.Load() >= needed {
		return nil
	}
	// If every waiting read sent the same, each would revoke the loads of those before it.
	select {
	case c.sendTurn <- struct{}{}:
		defer func() { <-c.sendTurn }()
	case <-ctx.Done():
		return contextError(ctx)
	}
	if conn.backlogSent.Load() >= needed {
		return nil
	}
	changes := c.backlog.changes.Load()
	if err := c.resend(ctx, conn, c.backlog.list(conn, false)); err != nil {
		return err
	}
	conn.backlogSent.Store(changes)
	return nil
}

func (c *Client) resend(ctx context.Context, conn *connection, byScope map[scope][]*entry) error {
	for _, entries := range byScope {
		for part := range split(entries, conn.limits, sizeOfEntry) {
			if err := c.resendPart(ctx, conn, part); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Client) resendPart(ctx context.Context, conn *connection, entries []*entry) error {
	_, err := conn.invalidate(ctx, entries, false)
	switch half := len(entries) / 2; {
	case err == nil:
	case errors.Is(err, ErrUnavailable):
		c.backlog.hold(entries, conn)
		return nil
	case !errors.Is(err, ErrInvalidRequest) || hasCode(err, codes.Unauthenticated):
		return err
	case half > 0 && !hasCode(err, codes.NotFound):
		// One bad name refuses the whole request, and must not take the others with it.
		if err := c.resendPart(ctx, conn, entries[:half]); err != nil {
			return err
		}
		return c.resendPart(ctx, conn, entries[half:])
	default:
		c.warn("a kept invalidation was refused", entries[0].namespace, err)
	}
	c.backlog.settle(entries)
	return nil
}

func (c *Client) warn(message, namespace string, err error) {
	c.options.Logger.Warn("pannier: "+message, "namespace", namespace, "error", err)
}
