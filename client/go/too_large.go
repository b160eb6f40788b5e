// This file has the values that are too large to cache. Each is counted, and its key is named here
// and in `pannier top`.

package pannier

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "pannier/v1"
)

const warnOfSizeEvery = 10 * time.Second

// A valueWrite is a Set, an Add or a Fill.
type valueWrite interface {
	proto.Message
	GetKey() string
	GetRecord() *pb.CacheRecord
}

func valueBytes(write valueWrite) int { return len(write.GetRecord().GetValue()) }

func (l limits) ofValue(namespace string) int {
	if most, ok := (*l.valueBytes.Load())[namespace]; ok {
		return int(most)
	}
	return l.bytes
}

// countTooLarge counts one, and returns an error that names it.
func (c *Client) countTooLarge(namespace string, write valueWrite, l limits) error {
	c.counts.tooLarge.Add(1)
	defer func() { go c.renewLimits() }()
	return &StatusError{codes.ResourceExhausted, fmt.Sprintf(
		"the value of %q in %s is too large: it has %d bytes, and max_value_bytes is %d",
		write.GetKey(), namespace, valueBytes(write), l.ofValue(namespace))}
}

// renewLimits asks for the limits on values again. A reload may have raised one, and it leaves the
// connection open.
func (c *Client) renewLimits() {
	conn := c.current.Load()
	if conn == nil {
		return
	}
	ctx, cancel := context.WithTimeout(c.lifetime, c.options.Timeout)
	defer cancel()
	if description, err := conn.stub.Describe(ctx, &pb.DescribeRequest{}); err == nil {
		conn.limits.valueBytes.Store(&description.MaxValueBytes)
	}
}

// warnOfSize is for a call that returns no error.
func (c *Client) warnOfSize(namespace string, err error) {
	now := time.Now()
	last, hasWarned := c.warnedOfSizeAt.LoadOrStore(namespace, now)
	if !hasWarned || now.Sub(last.(time.Time)) >= warnOfSizeEvery && c.warnedOfSizeAt.CompareAndSwap(namespace, last, now) {
		c.warn("not cached", namespace, err)
	}
}

// reportOf tells the sidecar of a value that it never sees.
func reportOf(namespace string, write valueWrite, lease []byte) *pb.FillRequest {
	return &pb.FillRequest{
		Namespace: namespace, Key: write.GetKey(), Lease: lease, ValueBytes: uint64(valueBytes(write)),
		Result: failed(codes.ResourceExhausted, "the value is too large to send"),
	}
}

func (c *Client) report(ctx context.Context, namespace string, write valueWrite) {
	_ = c.call(ctx, budget{timeout: c.options.Timeout, canFallBack: true}, func(ctx context.Context, conn *connection) error {
		_, err := conn.stub.Fill(ctx, reportOf(namespace, write, nil))
		return err
	})
}

// explain returns the error for a write. If it was refused for its size, that names the key.
func (c *Client) explain(ctx context.Context, namespace string, write valueWrite, err error) error {
	conn := c.current.Load()
	if !errors.Is(err, ErrLimitExceeded) || conn == nil || valueBytes(write) <= conn.limits.ofValue(namespace) {
		return err
	}
	if proto.Size(write) > conn.limits.bytes {
		c.report(ctx, namespace, write) // It was refused unread.
	}
	return c.countTooLarge(namespace, write, conn.limits)
}
