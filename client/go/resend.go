package pannier

import (
	"context"
	"errors"
	"fmt"
	"slices"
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

	refused = "the sidecar refused them"
	notKept = "an invalidation was not kept, and is lost, since too many are waiting: the " +
		"namespace's copies will be dropped instead, but an original that it named may stay"
)

var errBadName = fmt.Errorf("%w: a key or tag is empty or too long", ErrInvalidRequest)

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
	if c.lifetime.Err() != nil {
		c.loseBacklog(ErrClosed)
	}
	c.counts.lostInvalidations.Add(uint64(added.notKept))
	if added.needsWarning {
		c.warn(notKept, where.namespace, err)
	}
	if added.notKept > 0 {
		return fmt.Errorf("%w; in %q, %s", err, where.namespace, notKept)
	}
	return err
}

func (c *Client) watchBacklog() {
	repeatedAt := time.Now()
	for sleep(c.lifetime, pollInterval) && !c.backlog.stopWatching() {
		_ = c.callInOrder(c.lifetime, c.usualBudget(), func(ctx context.Context, conn *connection) error {
			if time.Since(repeatedAt) < repeatInterval {
				return nil
			}
			defer func() { repeatedAt = time.Now() }()
			return c.resend(ctx, conn, c.backlog.list(conn, true))
		})
	}
}

// flushBacklog is the last try, for which even a sidecar that is frozen or long gone may be back.
func (c *Client) flushBacklog() (err error) {
	ctx, cancel := context.WithTimeout(c.lifetime, lastTry)
	defer cancel()
	for c.backlog.size() > 0 {
		err = c.reach(ctx, budget{timeout: lastTry}, func(ctx context.Context, conn *connection) error {
			if err := c.sendBacklog(ctx, conn); err != nil {
				return err
			}
			// The sidecar itself goes on trying to record these.
			for _, held := range c.backlog.list(conn, true) {
				c.backlog.settle(held)
			}
			return nil
		})
		if !errors.Is(err, ErrUnreachable) || timeLeft(ctx) < 2*pollInterval || !sleep(ctx, pollInterval) {
			break
		}
	}
	return err
}

// loseBacklog gives up what a closed client still keeps, and tells whether there was any.
func (c *Client) loseBacklog(cause error) bool {
	lost := c.backlog.drain()
	for namespace, count := range lost {
		c.lose(namespace, count, "the client is closed", cause)
	}
	return len(lost) > 0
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
	request := requestFor(entries)
	request.SkipInvalid = true // One bad name must not take the others with it.
	response, err := conn.invalidate(ctx, request)
	switch {
	case err == nil && len(response.Skipped) > 0:
		c.lose(request.Namespace, len(response.Skipped), refused, errBadName)
	case err == nil:
	case errors.Is(err, ErrUnavailable):
		c.backlog.hold(entries, conn)
		return nil
	case !errors.Is(err, ErrInvalidRequest) || hasCode(err, codes.Unauthenticated):
		return err
	case hasCode(err, codes.InvalidArgument) && len(entries) > 1:
		// A 0.2.0 sidecar skips nothing.
		for one := range slices.Chunk(entries, 1) {
			if err := c.resendPart(ctx, conn, one); err != nil {
				return err
			}
		}
		return nil
	default:
		c.lose(request.Namespace, len(entries), refused, err)
	}
	c.backlog.settle(entries)
	return nil
}
