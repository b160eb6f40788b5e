package pannier

import (
	"context"
	"errors"
	"io"
	"time"

	pb "pannier/v1"
)

// prewarmTimeout bounds each request of a prewarm.
const prewarmTimeout = 10 * time.Minute

// PrewarmOptions may be left empty.
type PrewarmOptions struct {
	// Fleet warms every sidecar's L1, and not only this one's.
	Fleet bool
	// OnProgress hears of each step, on the caller's goroutine.
	OnProgress func(Progress)
}

// Progress has a prewarm's running totals.
type Progress struct {
	Total, Loaded, NotFound, Failed int
}

// Prewarm loads keys from the origin ahead of their traffic, and returns the totals. If some keys
// fail, a [*PartialError] comes with them.
func (n *Namespace[T]) Prewarm(ctx context.Context, keys []string, options PrewarmOptions) (Progress, error) {
	c, progress, failures := n.client, Progress{Total: len(keys)}, map[string]error{}
	if err := checkText(append([]string{n.name}, keys...)...); err != nil || c.isOff() {
		return progress, err
	}
	limits, err := c.limits(ctx, c.usualBudget())
	if err != nil {
		return progress, c.counts.addError(err)
	}
	for batch := range split(keys, limits, lengthOf) {
		before := progress
		take := func(report *pb.PrewarmResponse) {
			for key, failure := range report.Failures {
				failures[key] = errorOf(failure)
			}
			progress.Loaded = before.Loaded + int(report.Loaded)
			progress.NotFound = before.NotFound + int(report.NotFound)
			progress.Failed = before.Failed + int(report.Failed)
			if options.OnProgress != nil {
				options.OnProgress(progress)
			}
		}
		request := &pb.PrewarmRequest{Namespace: n.name, Keys: batch, Fleet: options.Fleet}
		if err := c.callInOrder(ctx, budget{timeout: prewarmTimeout}, func(ctx context.Context, conn *connection) error {
			return conn.prewarm(ctx, request, take)
		}); err != nil {
			return progress, c.counts.addError(err)
		}
	}
	return progress, c.counts.addError(partialError(failures))
}

func (conn *connection) prewarm(
	ctx context.Context, request *pb.PrewarmRequest, take func(*pb.PrewarmResponse),
) error {
	stream, err := conn.stub.Prewarm(ctx, request)
	if err != nil {
		return translate(ctx, err, false)
	}
	for {
		report, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			header, _ := stream.Header()
			return translate(ctx, err, len(header)+len(stream.Trailer()) > 0)
		}
		take(report)
	}
}
