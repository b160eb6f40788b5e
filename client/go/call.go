package pannier

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"
)

const (
	// retryInterval is how often a call looks for a sidecar that is starting.
	retryInterval = 10 * time.Millisecond
	// A sidecar that has gone may not be back soon, so calls wait only these parts of ConnectWait.
	goneDivisor, goneDivisorWithFallback = 2, 8
)

var (
	// errBroken marks a request that got no answer because its connection ended or could not be made.
	errBroken  = errors.New("the connection failed")
	errTimeout = fmt.Errorf("pannier: no answer in time: %w", context.DeadlineExceeded)
)

// A budget is how long a request may take.
type budget struct {
	timeout time.Duration
	// canFallBack is true if the caller can do without the sidecar, and so waits less for it.
	canFallBack bool
}

func (c *Client) usualBudget() budget { return budget{timeout: c.options.Timeout} }

// An attempt makes a request on one connection. It is repeated on another after errBroken.
type attempt func(context.Context, *connection) error

// A dial is one try at connecting, which all the callers that need a connection share.
type dial struct {
	done       chan struct{}
	connection *connection
	err        error
}

// call makes a request, unless the sidecar is frozen.
func (c *Client) call(ctx context.Context, b budget, try attempt) error {
	if c.pulse.isFrozen() && c.lifetime.Err() == nil {
		return c.unreachable(errFrozen)
	}
	err := c.reach(ctx, b, try)
	if errors.Is(err, errTimeout) {
		c.noteTimeout()
	}
	return err
}

// reach makes a request within its budget, and waits for a sidecar that is starting.
func (c *Client) reach(ctx context.Context, b budget, try attempt) error {
	ctx, cancel := context.WithTimeout(ctx, b.timeout)
	defer cancel()
	for failures := 0; ; failures++ {
		conn, err := c.connect(ctx)
		if err == nil {
			err = try(ctx, conn)
		}
		if !errors.Is(err, errBroken) {
			return err
		}
		if conn != nil {
			c.retire(conn)
		}
		// One failure may only have been an old connection.
		if failures > 0 && !c.pause(ctx, b) {
			if errors.Is(ctx.Err(), context.Canceled) {
				return ctx.Err()
			}
			return c.unreachable(err)
		}
	}
}

// callInOrder is for requests that read or store a value, which kept invalidations must precede.
func (c *Client) callInOrder(ctx context.Context, b budget, try attempt) error {
	return c.call(ctx, b, func(ctx context.Context, conn *connection) error {
		if err := c.sendBacklog(ctx, conn); err != nil {
			return err
		}
		return try(ctx, conn)
	})
}

// limits asks for those of the sidecar, if there is no connection that knows them.
func (c *Client) limits(ctx context.Context, b budget) (found limits, err error) {
	err = c.call(ctx, b, func(_ context.Context, conn *connection) error {
		found = conn.limits
		return nil
	})
	return found, err
}

func (c *Client) connect(ctx context.Context) (*connection, error) {
	if ctx.Err() != nil {
		return nil, contextError(ctx)
	}
	if conn := c.current.Load(); conn != nil && !conn.isRetired.Load() {
		return conn, nil
	}
	if c.lifetime.Err() != nil {
		return nil, ErrClosed
	}
	d := c.joinDial()
	select {
	case <-d.done:
		return d.connection, d.err
	case <-ctx.Done():
		return nil, contextError(ctx)
	}
}

// joinDial dials in a goroutine of its own, so that no caller's short deadline fails the others.
func (c *Client) joinDial() *dial {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.dialing != nil {
		return c.dialing
	}
	d := &dial{done: make(chan struct{})}
	if conn := c.current.Load(); conn != nil && !conn.isRetired.Load() {
		d.connection = conn
		close(d.done)
		return d
	}
	c.dialing = d
	go func() {
		defer close(d.done)
		d.connection, d.err = c.open()
		c.mu.Lock()
		defer c.mu.Unlock()
		c.dialing = nil
		if d.err == nil {
			c.awaySince = time.Time{}
			c.near.clear()
			c.current.Store(d.connection)
		}
	}()
	return d
}

// retire takes a connection out of use. A sidecar that is stopping may still answer its requests.
func (c *Client) retire(conn *connection) {
	if !conn.isRetired.Swap(true) {
		time.AfterFunc(c.options.Timeout, conn.close)
	}
}

// pause waits before the next try, or returns false if there is to be none.
func (c *Client) pause(ctx context.Context, b budget) bool {
	patience := c.options.ConnectWait
	if hasAnswered := c.current.Load() != nil; hasAnswered && b.canFallBack {
		patience /= goneDivisorWithFallback
	} else if hasAnswered {
		patience /= goneDivisor
	}
	c.mu.Lock()
	if c.awaySince.IsZero() {
		c.awaySince = time.Now()
	}
	patience -= time.Since(c.awaySince)
	c.mu.Unlock()
	return min(patience, timeLeft(ctx)) > retryInterval && sleep(ctx, retryInterval)
}

func (c *Client) unreachable(cause error) error {
	return fmt.Errorf("%w at %s: %v", ErrUnreachable, c.options.Address, cause)
}

func contextError(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return errTimeout
}

func timeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return math.MaxInt64
}

// sleep returns false if the context ends first.
func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}
