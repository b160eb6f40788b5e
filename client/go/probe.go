package pannier

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	pb "pannier/v1"
)

// timeoutsUntilFrozen is how many calls wait for a sidecar that answers nothing.
const timeoutsUntilFrozen = 3

var errFrozen = errors.New("it is frozen")

// A pulse tells a frozen sidecar from a slow origin or loader. Calls time out on either, but only
// a frozen sidecar leaves a probe unanswered. Probes are sent after a timeout, and while any caller
// waits for another's load. A probe is overdue after half of the client's timeout.
type pulse struct {
	// These two tell what has happened since the last answer of any kind.
	timeouts  atomic.Int64
	isOverdue atomic.Bool

	mu        sync.Mutex
	waiters   map[context.Context]context.CancelCauseFunc
	isProbing bool
}

func (p *pulse) isFrozen() bool {
	return p.isOverdue.Load() && p.timeouts.Load() >= timeoutsUntilFrozen
}

func (p *pulse) isInDoubt() bool { return p.timeouts.Load() > 0 || p.isOverdue.Load() }

// noteAnswer writes only after trouble, so that hits on many cores share its cache line.
func (p *pulse) noteAnswer() {
	if p.isInDoubt() {
		p.timeouts.Store(0)
		p.isOverdue.Store(false)
	}
}

func (p *pulse) noteOverdueProbe() {
	p.isOverdue.Store(true)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, release := range p.waiters {
		release(errFrozen)
	}
}

func (c *Client) noteTimeout() {
	c.pulse.timeouts.Add(1)
	c.startProbing()
}

// whileAnswering returns a context that ends with the cause errFrozen when a probe is overdue.
func (c *Client) whileAnswering(ctx context.Context) (_ context.Context, stop func()) {
	p := &c.pulse
	ctx, release := context.WithCancelCause(ctx)
	p.mu.Lock()
	p.waiters[ctx] = release
	p.mu.Unlock()
	c.startProbing()
	return ctx, func() {
		release(nil)
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.waiters, ctx)
	}
}

func (c *Client) startProbing() {
	c.pulse.mu.Lock()
	defer c.pulse.mu.Unlock()
	if !c.pulse.isProbing {
		c.pulse.isProbing = true
		go c.probe()
	}
}

// stopProbing returns true if no probe is needed, and the goroutine must then end.
func (p *pulse) stopProbing() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isProbing = len(p.waiters) > 0 || p.isInDoubt()
	return !p.isProbing
}

func (c *Client) probe() {
	half := c.options.Timeout / 2
	for c.lifetime.Err() == nil && !c.pulse.stopProbing() {
		overdue := time.AfterFunc(half, c.pulse.noteOverdueProbe)
		err := c.reach(c.lifetime, c.usualBudget(), func(ctx context.Context, conn *connection) error {
			_, err := conn.stub.Describe(ctx, &pb.DescribeRequest{})
			return err
		})
		overdue.Stop()
		if !errors.Is(err, errTimeout) {
			c.pulse.noteAnswer() // A sidecar that has gone is not frozen either.
			sleep(c.lifetime, half)
		}
	}
}
