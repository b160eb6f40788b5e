package pannier

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"net"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "pannier/v1"
)

const (
	// windowBytes is fixed, because a window that adapts costs a PING for each lone reply.
	windowBytes = 4 << 20
	// readBufferBytes lets one system call take a large value, or many small ones.
	readBufferBytes = 256 << 10
	// bytesPerName is what a request adds to a name: its tag, its length and perhaps a number.
	bytesPerName = 32
	// envelopeBytes is for a request's namespace, token and flags.
	envelopeBytes = 512
)

// A connection is one socket, and so reaches one run of one sidecar. It never reconnects: what a
// sidecar has told or been told says nothing about its successor.
type connection struct {
	stub   pb.CacheServiceClient
	reads  *readStream
	limits limits
	// stamps is nil if there is no near cache.
	stamps *stampFile
	// backlogSent is the last change to the backlog that this sidecar has applied.
	backlogSent atomic.Uint64
	isRetired   atomic.Bool
	close       context.CancelFunc
}

func (c *Client) open() (_ *connection, err error) {
	lifetime, end := context.WithCancel(c.lifetime)
	defer func() {
		if err != nil {
			end()
		}
	}()
	ctx, cancel := context.WithTimeout(lifetime, c.options.Timeout)
	defer cancel()

	socket, err := new(net.Dialer).DialContext(ctx, c.network, c.path)
	if err != nil {
		return nil, broken(err)
	}
	context.AfterFunc(lifetime, func() { _ = socket.Close() })
	channel, err := c.channelOn(socket)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(lifetime, func() { _ = channel.Close() })

	conn := &connection{stub: pb.NewCacheServiceClient(channel), close: end}
	description, err := conn.stub.Describe(ctx, &pb.DescribeRequest{})
	if err != nil {
		return nil, err
	}
	conn.limits = limits{int(description.MaxKeysPerCall), int(description.MaxMessageBytes), new(atomic.Pointer[map[string]uint64])}
	conn.limits.valueBytes.Store(&description.MaxValueBytes)
	if c.options.NearCacheBytes > 0 {
		conn.stamps = mapStampFile(ctx, description.StampFile)
		if ctx.Err() != nil {
			return nil, contextError(ctx)
		}
	}
	if conn.reads, err = openReadStream(lifetime, conn, c.giveBack); err != nil {
		return nil, err
	}
	go func() {
		conn.reads.receive(&c.pulse)
		c.retire(conn)
	}()
	return conn, nil
}

func (c *Client) channelOn(socket net.Conn) (*grpc.ClientConn, error) {
	var isUsed atomic.Bool
	security, authority := insecure.NewCredentials(), "localhost"
	if c.options.TLS != nil {
		security, authority = credentials.NewTLS(c.options.TLS), c.path
	}
	options := []grpc.DialOption{
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if isUsed.Swap(true) {
				return nil, net.ErrClosed
			}
			return socket, nil
		}),
		grpc.WithTransportCredentials(security),
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(windowBytes),
		grpc.WithReadBufferSize(readBufferBytes),
		grpc.WithUnaryInterceptor(c.interceptCall),
		grpc.WithStreamInterceptor(c.interceptStream),
		// The sidecar bounds its own replies.
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(newWireCodec())),
	}
	if c.options.Token != "" {
		options = append(options, grpc.WithPerRPCCredentials(bearer(c.options.Token)))
	}
	return grpc.NewClient("passthrough:///"+authority, options...)
}

type bearer string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(b)}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }

// interceptCall surrounds each unary call, and turns gRPC's errors into this package's.
func (c *Client) interceptCall(
	ctx context.Context, method string, request, response any,
	channel *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	var header, trailer metadata.MD
	options = append(slices.Clip(options), grpc.Header(&header), grpc.Trailer(&trailer))
	err := invoke(c.withOwnMetadata(ctx), method, request, response, channel, options...)
	isAnswer := len(header)+len(trailer) > 0
	if isAnswer {
		c.pulse.noteAnswer()
	}
	return translate(ctx, err, isAnswer)
}

func (c *Client) interceptStream(
	ctx context.Context, description *grpc.StreamDesc, channel *grpc.ClientConn,
	method string, open grpc.Streamer, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	return open(c.withOwnMetadata(ctx), description, channel, method, options...)
}

// withOwnMetadata replaces the caller's outgoing metadata, which is meant for other services and
// may hold their credentials.
func (c *Client) withOwnMetadata(ctx context.Context) context.Context {
	var own metadata.MD
	if traceparent := c.options.Tracing.traceparent(ctx); traceparent != "" {
		own = metadata.Pairs("traceparent", traceparent)
	}
	return metadata.NewOutgoingContext(ctx, own)
}

// translate needs to know whether the sidecar answered, since gRPC reports a lost connection with
// the same codes that a sidecar uses.
func translate(ctx context.Context, err error, isAnswer bool) error {
	switch s := status.Convert(err); {
	case err == nil:
		return nil
	case isAnswer && ctx.Err() == nil:
		return &StatusError{s.Code(), s.Message()}
	case ctx.Err() != nil || s.Code() == codes.DeadlineExceeded:
		return contextError(ctx)
	default:
		return broken(errors.New(s.Message()))
	}
}

func broken(cause error) error { return fmt.Errorf("%w: %v", errBroken, cause) }

// limits are a sidecar's bounds on one request.
type limits struct {
	names, bytes int
	valueBytes   *atomic.Pointer[map[string]uint64]
}

func (l limits) fit(names, bytes int) bool {
	return names <= l.names && bytes+names*bytesPerName+envelopeBytes <= l.bytes
}

// split yields runs of items that each fit one request. An item that is too large for any request
// is alone in its run.
func split[T any](items []T, l limits, sizeOf func(T) int) iter.Seq[[]T] {
	return func(yield func([]T) bool) {
		start, bytes := 0, 0
		for i, item := range items {
			size := sizeOf(item)
			if bytes += size; i > start && !l.fit(i-start+1, bytes) {
				if !yield(items[start:i]) {
					return
				}
				start, bytes = i, size
			}
		}
		if start < len(items) {
			yield(items[start:])
		}
	}
}

func lengthOf(key string) int { return len(key) }
