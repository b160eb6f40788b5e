// The Go client's driver for tests/clients/every_language, whose __init__.py has the protocol.
// It is a module of its own, so that the client's does not require OpenTelemetry.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"pannier"
)

type request struct {
	ID                          int
	Op, Address, Namespace, Key string
	Shape, Traceparent          string
	Keys, Tags                  []string
	Value                       *[]byte
	Values                      map[string][]byte
	All, Authoritative, Create  bool
	Delta                       int64
	Version                     uint64
	AsOf                        uint64            `json:"as_of,string"`
	ExactTTL                    bool              `json:"exact_ttl"`
	MinVersions                 map[string]uint64 `json:"min_versions"`
	WaitForFleet                bool              `json:"wait_for_fleet"`
	TTLMs                       int               `json:"ttl_ms"`
	TimeoutMs                   int               `json:"timeout_ms"`
	ConnectWaitMs               int               `json:"connect_wait_ms"`
}

func (r request) ttl() time.Duration { return time.Duration(r.TTLMs) * time.Millisecond }

func (r request) options() []pannier.Option {
	options := []pannier.Option{
		pannier.Tags(r.Tags...), pannier.TTL(r.ttl()), pannier.Version(r.Version), pannier.AsOf(r.AsOf),
	}
	if r.Authoritative {
		options = append(options, pannier.Authoritative())
	}
	if r.ExactTTL {
		options = append(options, pannier.ExactTTL())
	}
	return options
}

type reply = map[string]any

type call struct {
	cancel context.CancelFunc
	loaded chan request
}

var (
	client    *pannier.Client
	codec     pannier.Codec[[]byte]
	errLoader = errors.New("the source is down")
	outputMu  sync.Mutex
)

func main() {
	calls := map[int]call{}
	for input := json.NewDecoder(os.Stdin); ; {
		var r request
		if err := input.Decode(&r); errors.Is(err, io.EOF) {
			disconnect()
			return
		} else if err != nil {
			log.Fatal(err)
		}
		switch r.Op {
		case "connect":
			answer(r.ID, reply{}, connect(r))
		case "stats":
			answer(r.ID, stats(), nil)
		case "loaded", "load_failed":
			calls[r.ID].loaded <- r
		case "cancel":
			calls[r.ID].cancel()
		default:
			carrier := propagation.MapCarrier{"traceparent": r.Traceparent}
			ctx, cancel := context.WithCancel(propagation.TraceContext{}.Extract(context.Background(), carrier))
			c, namespace := call{cancel, make(chan request, 1)}, pannier.NewNamespace(client, r.Namespace, codec)
			calls[r.ID] = c
			go func() {
				result, err := perform(ctx, namespace, r, c.loaded)
				answer(r.ID, result, err)
			}()
		}
	}
}

func connect(r request) (err error) {
	disconnect()
	codec = codecOf([]byte(r.Shape))
	client, err = pannier.NewClient(pannier.Options{
		Address:     r.Address,
		Timeout:     time.Duration(r.TimeoutMs) * time.Millisecond,
		ConnectWait: time.Duration(r.ConnectWaitMs) * time.Millisecond,
		Tracing:     pannier.OpenTelemetry(trace.SpanContextFromContext),
	})
	return err
}

func disconnect() {
	if client != nil {
		_ = client.Close()
	}
}

func codecOf(shape []byte) pannier.Codec[[]byte] {
	if len(shape) == 0 {
		return pannier.Bytes()
	}
	return pannier.Codec[[]byte]{
		Encode: func(value []byte) ([]byte, error) { return slices.Concat(shape, value), nil },
		Decode: func(data []byte) ([]byte, error) {
			if value, ok := bytes.CutPrefix(data, shape); ok {
				return value, nil
			}
			return nil, errors.New("another shape")
		},
	}
}

func stats() (fields reply) {
	text, err := json.Marshal(client.Stats())
	if err := errors.Join(err, json.Unmarshal(text, &fields)); err != nil {
		log.Fatal(err)
	}
	return fields
}

func perform(ctx context.Context, n *pannier.Namespace[[]byte], r request, loaded chan request) (reply, error) {
	switch r.Op {
	case "get":
		value, found, err := n.Get(ctx, r.Key)
		return reply{"value": encoded(value, found)}, err
	case "read":
		read, err := n.Read(ctx, r.Key)
		return reply{"value": encoded(read.Value, read.Found), "unsure": read.Unsure, "as_of": fmt.Sprint(read.AsOf)}, err
	case "get_many":
		return batchReply(n.GetMany(ctx, r.Keys))
	case "get_or_load_many":
		return batchReply(n.GetOrLoadMany(ctx, r.Keys, batchLoaderOf(r.ID, loaded), r.options()...))
	case "get_or_load":
		value, err := n.GetOrLoad(ctx, r.Key, loaderOf(r.ID, loaded), r.options()...)
		if errors.Is(err, pannier.ErrNotFound) {
			return reply{"value": nil}, nil
		}
		return reply{"value": encoded(value, true)}, err
	case "set":
		result, err := n.Set(ctx, r.Key, *r.Value, r.options()...)
		return reply{"applied": result.Applied}, err
	case "set_many":
		_, err := n.SetMany(ctx, r.Values, r.options()...)
		failures, err := failuresIn(err)
		return reply{"failures": failures}, err
	case "add":
		added, err := n.Add(ctx, r.Key, *r.Value, r.options()...)
		return reply{"added": added}, err
	case "increment":
		if r.Create {
			count, err := n.Increment(ctx, r.Key, r.Delta, r.ttl())
			return reply{"count": count}, err
		}
		count, existed, err := n.IncrementExisting(ctx, r.Key, r.Delta)
		if !existed {
			return reply{"count": nil}, err
		}
		return reply{"count": count}, err
	case "touch":
		existed, err := n.Touch(ctx, r.Key, r.ttl())
		return reply{"existed": existed}, err
	case "delete":
		existed, err := n.Delete(ctx, pannier.Deletion{Key: r.Key})
		return reply{"existed": existed}, err
	case "invalidate":
		change := pannier.Invalidation{
			Keys: r.Keys, Tags: r.Tags, All: r.All, WaitForFleet: r.WaitForFleet, MinVersions: r.MinVersions,
		}
		_, err := n.Invalidate(ctx, change)
		return reply{}, err
	case "prewarm":
		totals, err := n.Prewarm(ctx, r.Keys, pannier.PrewarmOptions{})
		_, err = failuresIn(err)
		return reply{"loaded": totals.Loaded, "not_found": totals.NotFound, "failed": totals.Failed}, err
	}
	return nil, errors.New("an unknown op")
}

func batchReply(found map[string][]byte, err error) (reply, error) {
	for key, value := range found {
		found[key] = encoded(value, true)
	}
	failures, err := failuresIn(err)
	return reply{"values": found, "failures": failures}, err
}

func loaderOf(id int, loaded chan request) pannier.Loader[[]byte] {
	return func(ctx context.Context, _ string) ([]byte, error) {
		answer(id, reply{"load": true}, nil)
		r, err := awaitLoad(ctx, loaded)
		if err != nil {
			return nil, err
		} else if r.Value == nil {
			return nil, pannier.ErrNotFound
		}
		return *r.Value, nil
	}
}

func batchLoaderOf(id int, loaded chan request) pannier.BatchLoader[[]byte] {
	return func(ctx context.Context, keys []string) (map[string][]byte, error) {
		answer(id, reply{"load": true, "keys": keys}, nil)
		r, err := awaitLoad(ctx, loaded)
		return r.Values, err
	}
}

func awaitLoad(ctx context.Context, loaded chan request) (request, error) {
	select {
	case <-ctx.Done():
		return request{}, ctx.Err()
	case r := <-loaded:
		if r.Op == "load_failed" {
			return r, errLoader
		}
		return r, nil
	}
}

// encoded is nil, and so null in JSON, only if there is no value.
func encoded(value []byte, found bool) []byte {
	if found && value == nil {
		return []byte{}
	}
	return value
}

func failuresIn(err error) (map[string]string, error) {
	names := map[string]string{}
	partial, ok := errors.AsType[*pannier.PartialError](err)
	if !ok {
		return names, err
	}
	for key, err := range partial.Failures {
		names[key] = nameOf(err)
	}
	return names, nil
}

func nameOf(err error) string {
	if errors.Is(err, pannier.ErrUnreachable) {
		return "unreachable"
	}
	for kind, name := range map[error]string{
		pannier.ErrInvalidRequest: "invalid_request",
		pannier.ErrLimitExceeded:  "limit_exceeded",
		pannier.ErrUnavailable:    "unavailable",
		pannier.ErrCodec:          "codec",
		context.DeadlineExceeded:  "deadline_exceeded",
		context.Canceled:          "cancelled",
		errLoader:                 "loader",
	} {
		if errors.Is(err, kind) {
			return name
		}
	}
	return "other"
}

func answer(id int, message reply, err error) {
	if err != nil {
		message = reply{"error": nameOf(err), "message": err.Error()}
	}
	message["id"] = id
	outputMu.Lock()
	defer outputMu.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(message); err != nil {
		log.Fatal(err)
	}
}
