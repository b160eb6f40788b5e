package pannier

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	pb "pannier/v1"
)

// maxReentries allows for wrappers that cache the same key. Past it there is a cycle.
const maxReentries = 8

// A runningLoad is one call of a loader, as the code under its context sees it.
type runningLoad struct {
	namespace string
	outer     *runningLoad
	// hasEnded matters to goroutines that outlive the loader and still have its context.
	hasEnded atomic.Bool

	// mu guards each key's terms. The map itself never changes.
	mu    sync.Mutex
	terms map[string]*terms
}

type runningKey struct{}

// Annotate adds options that a loader learns only as it loads, such as a row's tags or version.
// It takes the loader's context, and does nothing with any other. In a batch, it is for every key.
func Annotate(ctx context.Context, options ...Option) {
	if running := innermostLoad(ctx); running != nil {
		for key := range running.terms {
			running.annotate(key, options...)
		}
	}
}

// AnnotateKey is [Annotate] for one of the keys that a [BatchLoader] was given.
func AnnotateKey(ctx context.Context, key string, options ...Option) {
	if running := innermostLoad(ctx); running != nil && running.terms[key] != nil {
		running.annotate(key, options...)
	}
}

func (r *runningLoad) annotate(key string, options ...Option) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.terms[key].apply(options)
}

func innermostLoad(ctx context.Context) *runningLoad {
	running, _ := ctx.Value(runningKey{}).(*runningLoad)
	return running
}

// runningLoadsOf returns the loads of this key that the caller is inside, the innermost first.
func runningLoadsOf(ctx context.Context, name fullKey) (loads []*runningLoad) {
	for r := innermostLoad(ctx); r != nil; r = r.outer {
		if r.namespace == name.namespace && r.terms[name.key] != nil && !r.hasEnded.Load() {
			loads = append(loads, r)
		}
	}
	return loads
}

// beginLoad returns the context for a loader.
func beginLoad(
	ctx context.Context, namespace string, keys []string, options []Option,
) (context.Context, *runningLoad, error) {
	running := &runningLoad{namespace: namespace, outer: innermostLoad(ctx), terms: map[string]*terms{}}
	for _, key := range keys {
		if len(runningLoadsOf(ctx, fullKey{namespace, key})) > maxReentries {
			return nil, nil, fmt.Errorf(
				"%w: the loader of %q in %q keeps asking for that same key", ErrInvalidRequest, key, namespace)
		}
		running.terms[key] = termsOf(options)
	}
	return context.WithValue(ctx, runningKey{}, running), running, nil
}

// fillOf says how to cache a key's value, or its "not found". It takes the loader's context.
func (r *runningLoad) fillOf(ctx context.Context, key string, value []byte, found bool) (*pb.FillRequest, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.terms[key]
	if loads := runningLoadsOf(ctx, fullKey{r.namespace, key}); len(loads) > 1 {
		// The outermost load is the one that is cached, so it takes the inner ones' terms too.
		loads[1].annotate(key, Tags(t.tags...), TTL(t.ttl), func(outer *terms) {
			outer.noStore, outer.exactTTL = outer.noStore || t.noStore, outer.exactTTL || t.exactTTL
		})
	}
	record, err := t.record(value)
	if err != nil {
		return nil, err
	}
	fill := &pb.FillRequest{Key: key, AsOf: t.asOf}
	switch {
	case found:
		fill.Result = &pb.FillRequest_Record{Record: record}
	case len(t.tags) > 0 || t.noStore:
		fill.Result = &pb.FillRequest_Absent{Absent: &pb.Absence{Tags: record.Tags, NoStore: t.noStore}}
	default:
		// Nobody has said which tags concern the key, so any tag must end its "not found".
		fill.Result = &pb.FillRequest_NotFound{NotFound: true}
	}
	return fill, nil
}
