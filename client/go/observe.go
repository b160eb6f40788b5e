// This file has what an application sees of its client: counts, warnings and traces.

package pannier

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	pb "pannier/v1"
)

// Stats says what a client has done. All but the last two only grow.
type Stats struct {
	// NearHits counts the keys that the near cache answered.
	NearHits uint64 `json:"near_hits"`
	// SidecarHits counts the keys that the sidecar answered, with a value or "not found".
	SidecarHits uint64 `json:"sidecar_hits"`
	// Loads counts the keys for which a loader ran.
	Loads uint64 `json:"loads"`
	// Fallbacks counts the keys that were loaded because the sidecar was away.
	Fallbacks uint64 `json:"fallbacks"`
	// Errors counts the calls that the sidecar failed or did not answer, even if they fell back.
	Errors uint64 `json:"errors"`
	// TooLarge counts the values that were not cached because they are past max_value_bytes.
	TooLarge uint64 `json:"too_large"`
	// LostInvalidations counts the kept keys and tags that were given up, and those with no room.
	LostInvalidations uint64 `json:"lost_invalidations"`
	// KeptInvalidations is how many keys and tags now wait to be sent.
	KeptInvalidations uint64 `json:"kept_invalidations"`
	// Connected is whether the sidecar was there when it was last needed, and is not frozen.
	Connected bool `json:"connected"`
}

// Stats makes no request.
func (c *Client) Stats() Stats {
	stats := Stats{
		SidecarHits:       c.counts.sidecarHits.Load(),
		Loads:             c.counts.loads.Load(),
		Fallbacks:         c.counts.fallbacks.Load(),
		Errors:            c.counts.errors.Load(),
		TooLarge:          c.counts.tooLarge.Load(),
		LostInvalidations: c.counts.lostInvalidations.Load(),
		KeptInvalidations: uint64(c.backlog.size()),
	}
	for i := range c.counts.nearHits {
		stats.NearHits += c.counts.nearHits[i].Load()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	stats.Connected = c.current.Load() != nil && c.awaySince.IsZero() && !c.pulse.isFrozen()
	return stats
}

const (
	// nearHitStripes keeps cores that read different keys from contending for one counter.
	nearHitStripes = 32
	cacheLineBytes = 64
)

type counts struct {
	nearHits [nearHitStripes]struct {
		_ [cacheLineBytes]byte
		atomic.Uint64
	}
	sidecarHits, loads, fallbacks, errors, tooLarge, lostInvalidations atomic.Uint64
}

func (c *counts) addNearHit(response *pb.GetResponse) {
	c.nearHits[response.Reuse.KeySlot%nearHitStripes].Add(1)
}

// addError takes the outcome of a caller's call, counts it if the sidecar failed, and returns it.
func (c *counts) addError(err error) error {
	if err == nil {
		return nil
	}
	_, wasAnswered := errors.AsType[*StatusError](err)
	if wasAnswered || errors.Is(err, ErrUnreachable) || errors.Is(err, errTimeout) {
		c.errors.Add(1)
	}
	return err
}

func (c *Client) warn(message, namespace string, err error) {
	c.options.Logger.Warn("pannier: "+message, "namespace", namespace, "error", err)
}

// warnOfShape warns once for each namespace, since a deploy makes all of its values fail.
func (c *Client) warnOfShape(namespace string, err error) {
	if _, hasWarned := c.reshaped.LoadOrStore(namespace, true); !hasWarned {
		c.warn("a cached value does not decode, so it is loaded again", namespace, err)
	}
}

// lose counts and logs invalidations that will never be sent.
func (c *Client) lose(namespace string, count int, why string, err error) {
	c.counts.lostInvalidations.Add(uint64(count))
	c.options.Logger.Warn("pannier: invalidations are lost: "+why, "namespace", namespace, "count", count, "error", err)
}

// Tracing finds a caller's trace in its context. The zero value finds none.
type Tracing struct {
	find func(context.Context) string
}

// OpenTelemetry makes the sidecar's spans join their callers' traces. It takes one function of
// go.opentelemetry.io/otel/trace, so that this package need not import that:
//
//	pannier.Options{Tracing: pannier.OpenTelemetry(trace.SpanContextFromContext)}
func OpenTelemetry[SpanContext interface {
	IsValid() bool
	TraceID() TraceID
	SpanID() SpanID
	TraceFlags() Flags
}, TraceID ~[16]byte, SpanID ~[8]byte, Flags ~byte](spanContextOf func(context.Context) SpanContext) Tracing {
	return Tracing{func(ctx context.Context) string {
		span := spanContextOf(ctx)
		if !span.IsValid() {
			return ""
		}
		return fmt.Sprintf("00-%x-%x-%02x", [16]byte(span.TraceID()), [8]byte(span.SpanID()), byte(span.TraceFlags()))
	}}
}

// traceparent returns the W3C header of the caller's span, or "".
func (t Tracing) traceparent(ctx context.Context) string {
	if t.find == nil {
		return ""
	}
	return t.find(ctx)
}
