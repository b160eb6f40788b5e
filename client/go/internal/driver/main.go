// The Go client's driver for tests/clients/every_language, whose __init__.py has the protocol.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"pannier"
)

type request struct {
	ID                          int
	Op, Address, Namespace, Key string
	Keys, Tags                  []string
	Value                       *[]byte
	All                         bool
	WaitForFleet                bool `json:"wait_for_fleet"`
	TimeoutMs                   int  `json:"timeout_ms"`
	ConnectWaitMs               int  `json:"connect_wait_ms"`
}

type reply = map[string]any

type call struct {
	cancel context.CancelFunc
	loaded chan request
}

var (
	client    *pannier.Client
	errLoader = errors.New("the loader failed")
	outputMu  sync.Mutex
)

func main() {
	calls := map[int]call{}
	for input := json.NewDecoder(os.Stdin); ; {
		var r request
		if err := input.Decode(&r); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		switch r.Op {
		case "connect":
			answer(r.ID, reply{}, connect(r))
		case "loaded", "load_failed":
			calls[r.ID].loaded <- r
		case "cancel":
			calls[r.ID].cancel()
		default:
			ctx, cancel := context.WithCancel(context.Background())
			c, namespace := call{cancel, make(chan request, 1)}, pannier.NewNamespace(client, r.Namespace, pannier.Bytes())
			calls[r.ID] = c
			go func() {
				result, err := perform(ctx, namespace, r, c.loaded)
				answer(r.ID, result, err)
			}()
		}
	}
}

func connect(r request) (err error) {
	if client != nil {
		_ = client.Close()
	}
	client, err = pannier.NewClient(pannier.Options{
		Address:     r.Address,
		Timeout:     time.Duration(r.TimeoutMs) * time.Millisecond,
		ConnectWait: time.Duration(r.ConnectWaitMs) * time.Millisecond,
	})
	return err
}

func perform(ctx context.Context, n *pannier.Namespace[[]byte], r request, loaded chan request) (reply, error) {
	switch r.Op {
	case "get":
		value, found, err := n.Get(ctx, r.Key)
		return reply{"value": encoded(value, found)}, err
	case "read":
		read, err := n.Read(ctx, r.Key)
		return reply{"value": encoded(read.Value, read.Found), "unsure": read.Unsure}, err
	case "get_many":
		found, err := n.GetMany(ctx, r.Keys)
		for key, value := range found {
			found[key] = encoded(value, true)
		}
		failures, err := failuresIn(err)
		return reply{"values": found, "failures": failures}, err
	case "get_or_load":
		value, err := n.GetOrLoad(ctx, r.Key, loaderOf(r.ID, loaded), pannier.Tags(r.Tags...))
		if errors.Is(err, pannier.ErrNotFound) {
			return reply{"value": nil}, nil
		}
		return reply{"value": encoded(value, true)}, err
	case "set":
		_, err := n.Set(ctx, r.Key, *r.Value, pannier.Tags(r.Tags...))
		return reply{}, err
	case "invalidate":
		change := pannier.Invalidation{Keys: r.Keys, Tags: r.Tags, All: r.All, WaitForFleet: r.WaitForFleet}
		_, err := n.Invalidate(ctx, change)
		return reply{}, err
	case "prewarm":
		totals, err := n.Prewarm(ctx, r.Keys, pannier.PrewarmOptions{})
		_, err = failuresIn(err)
		return reply{"loaded": totals.Loaded, "not_found": totals.NotFound, "failed": totals.Failed}, err
	}
	return nil, errors.New("an unknown op")
}

func loaderOf(id int, loaded chan request) pannier.Loader[[]byte] {
	return func(ctx context.Context, _ string) ([]byte, error) {
		answer(id, reply{"load": true}, nil)
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case r := <-loaded:
			if r.Op == "load_failed" {
				return nil, errLoader
			} else if r.Value == nil {
				return nil, pannier.ErrNotFound
			}
			return *r.Value, nil
		}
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
