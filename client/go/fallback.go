package pannier

import (
	"context"
	"errors"
	"sync"

	pb "pannier/v1"
)

// localLoads lets a process's callers share their loads while the sidecar is away.
type localLoads struct {
	mu      sync.Mutex
	flights map[fullKey]*flight
}

type flight struct {
	key  string
	done chan struct{}
	// result stays nil if the load fails, and then a waiter takes its turn.
	result *pb.FillRequest
}

// fallBack loads keys without the sidecar, once for all the callers in this process.
func (l *loading[T]) fallBack(ctx context.Context, keys []string) error {
	l.client.counts.fallbacks.Add(uint64(len(keys)))
	waiting, cancel := context.WithTimeout(ctx, l.client.options.LoadTimeout)
	defer cancel()
	for len(keys) > 0 {
		// A caller's own loads come first, so two batches never wait for each other.
		own, others := l.client.localLoads.join(l.name, keys)
		if err := l.lead(ctx, own); err != nil {
			return err
		}
		keys = nil
		for _, f := range others {
			if !f.endsWithin(waiting) {
				return contextError(waiting)
			}
			// The other caller may have another codec.
			if record := f.result.GetRecord(); f.result == nil || record != nil && l.take(f.key, record.Value) != nil {
				keys = append(keys, f.key)
			}
		}
	}
	return nil
}

func (l *loading[T]) lead(ctx context.Context, flights []*flight) error {
	defer l.client.localLoads.end(l.name, flights)
	var keys []string
	for _, f := range flights {
		keys = append(keys, f.key)
	}
	fills, err := l.load(ctx, keys)
	for i, fill := range fills {
		flights[i].result = fill
	}
	return err
}

// endsWithin waits for the flight. One that has ended counts, even if the context has too.
func (f *flight) endsWithin(ctx context.Context) bool {
	select {
	case <-f.done:
	case <-ctx.Done():
	}
	select {
	case <-f.done:
		return !errors.Is(ctx.Err(), context.Canceled)
	default:
		return false
	}
}

// join returns the flights that the caller must lead, and those that others do.
func (l *localLoads) join(namespace string, keys []string) (own, others []*flight) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.flights == nil {
		l.flights = map[fullKey]*flight{}
	}
	for _, key := range keys {
		name := fullKey{namespace, key}
		if f := l.flights[name]; f != nil {
			others = append(others, f)
		} else {
			l.flights[name] = &flight{key: key, done: make(chan struct{})}
			own = append(own, l.flights[name])
		}
	}
	return own, others
}

func (l *localLoads) end(namespace string, flights []*flight) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, f := range flights {
		if name := (fullKey{namespace, f.key}); l.flights[name] == f {
			delete(l.flights, name)
		}
		close(f.done)
	}
}

// forget keeps later callers from joining the loads under way, which may now be old.
func (l *localLoads) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.flights = nil
}
