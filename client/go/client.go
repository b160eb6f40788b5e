// Package pannier is the Go client of Pannier, a caching sidecar.
//
// Make one [Client] for the process, and a [Namespace] for each kind of value. Both are safe for
// concurrent use. While the sidecar is away, loads go on and invalidations are kept.
package pannier

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "pannier/v1"
)

// Off is the address of a client that connects to nothing and caches nothing.
const Off = "off"

// reportTimeout is how long Close waits to tell the sidecar of the last near hits.
const reportTimeout = 250 * time.Millisecond

// Options are a client's settings. The zero value of each field is its default.
type Options struct {
	// Address is host:port, unix:///path or [Off]. The default is $PANNIER_ADDRESS, or
	// 127.0.0.1:7420.
	Address string
	// Timeout bounds each request to the sidecar, whatever its context allows. The default is 5 s.
	Timeout time.Duration
	// LoadTimeout is how long GetOrLoad waits for another caller's load. The default is 60 s.
	LoadTimeout time.Duration
	// ConnectWait is how long calls wait for a sidecar that is starting. After that they fail at
	// once, until it is there. For one that has gone they wait half as long, or an eighth if they
	// have a loader. The default is 2 s, and -1 is no wait.
	ConnectWait time.Duration
	// NearCacheBytes bounds the near cache. The default is 32 MiB, and -1 turns it off.
	NearCacheBytes int
	// Token is for a host:port that asks for one. The default is $PANNIER_TOKEN.
	Token string
	// TLS is for a host:port that asks for it.
	TLS *tls.Config
	// Logger gets warnings. The default is slog.Default().
	Logger *slog.Logger
	// Tracing passes callers' traces on to the sidecar. See [OpenTelemetry].
	Tracing Tracing
}

// A Client is a process's tie to its sidecar.
type Client struct {
	options       Options
	network, path string

	// lifetime ends at Close, and all of the client's goroutines end with it.
	lifetime context.Context
	end      context.CancelFunc

	// current is nil until a sidecar has answered. It may have been retired since.
	current atomic.Pointer[connection]
	// mu guards dialing and awaySince.
	mu        sync.Mutex
	dialing   *dial
	awaySince time.Time

	pulse      pulse
	near       nearCache
	backlog    backlog
	localLoads localLoads
	// sendTurn is held by the one goroutine that is sending the backlog.
	sendTurn chan struct{}

	counts counts
	// reshaped has the namespaces in which a value has failed to decode.
	reshaped sync.Map
	// warnedOfSizeAt has each namespace's last warning of a value that is too large.
	warnedOfSizeAt sync.Map
}

// NewClient fails only on bad options. It connects on first use.
func NewClient(options Options) (*Client, error) {
	o := &options
	o.Address = strings.TrimSpace(cmp.Or(o.Address, os.Getenv("PANNIER_ADDRESS"), "127.0.0.1:7420"))
	o.Timeout = cmp.Or(o.Timeout, 5*time.Second)
	o.LoadTimeout = cmp.Or(o.LoadTimeout, time.Minute)
	o.ConnectWait = cmp.Or(o.ConnectWait, 2*time.Second)
	o.NearCacheBytes = cmp.Or(o.NearCacheBytes, 32<<20)
	o.Token = strings.TrimSpace(cmp.Or(o.Token, os.Getenv("PANNIER_TOKEN")))
	o.Logger = cmp.Or(o.Logger, slog.Default())
	if o.Timeout < 0 || o.LoadTimeout < 0 {
		return nil, errors.New("pannier: Timeout and LoadTimeout cannot be negative")
	}
	if strings.ContainsFunc(o.Token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return nil, errors.New("pannier: a token is printable ASCII")
	}
	network, path, err := parseAddress(o.Address)
	if err != nil {
		return nil, err
	}
	if network == "unix" {
		o.Token, o.TLS = "", nil // A sidecar's unix socket takes neither.
	}
	c := &Client{options: options, network: network, path: path, sendTurn: make(chan struct{}, 1)}
	c.near.maxBytes, c.near.otherHits = o.NearCacheBytes, map[string]uint64{}
	c.pulse.waiters = map[context.Context]context.CancelCauseFunc{}
	c.lifetime, c.end = context.WithCancel(context.Background())
	return c, nil
}

// Close tries for up to 2 s more to send the invalidations that are kept. It returns an error if
// any is lost. Later calls fail with [ErrClosed].
func (c *Client) Close() error {
	err := c.flushBacklog()
	c.near.close()
	c.reportHits()
	c.end()
	c.current.Store(nil)
	if err = cmp.Or(err, ErrClosed); c.loseBacklog(err) {
		return fmt.Errorf("pannier: closing with invalidations that were never sent: %w", err)
	}
	return nil
}

func (c *Client) isOff() bool { return c.options.Address == Off }

// reportHits sends the counts that no later read will. They are not worth a new connection.
func (c *Client) reportHits() {
	ctx, cancel := context.WithTimeout(c.lifetime, reportTimeout)
	defer cancel()
	if conn := c.current.Load(); conn != nil && !c.pulse.isFrozen() {
		for namespace, hits := range c.near.takeAllOtherHits() {
			_, _ = conn.stub.GetMany(ctx, &pb.GetManyRequest{Namespace: namespace, WantReuse: true, OtherNearHits: hits})
		}
	}
}

func parseAddress(address string) (network, path string, err error) {
	if address == Off {
		return "", "", nil
	}
	if path, isUnix := strings.CutPrefix(address, "unix:"); isUnix {
		if path = strings.TrimPrefix(path, "//"); path != "" {
			return "unix", path, nil
		}
	} else if host, port, err := net.SplitHostPort(address); err == nil && host != "" {
		if number, err := strconv.ParseUint(port, 10, 16); err == nil && number > 0 {
			return "tcp", address, nil
		}
	}
	return "", "", fmt.Errorf("pannier: an address is host:port or unix:///path, not %q", address)
}
