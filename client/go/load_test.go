package pannier_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"pannier"
)

func TestGetOrLoadTakesItsTypeFromTheLoader(t *testing.T) {
	type price struct{ Cents int }
	client := connect(t, pannier.Options{})
	for _, cents := range []int{5, 6} {
		got := must(pannier.GetOrLoad(t.Context(), client, "things", t.Name(), loads(price{cents})))
		want(t, got, price{5})
	}
}

func TestALoaderThatPanicsGivesItsLeaseBack(t *testing.T) {
	n := things(connect(t, pannier.Options{}))
	func() {
		defer func() { want(t, recover(), "boom") }()
		_, _ = n.GetOrLoad(t.Context(), t.Name(), func(context.Context, string) (string, error) { panic("boom") })
	}()
	want(t, must(n.GetOrLoad(t.Context(), t.Name(), loads("second"))), "second")
}

func TestAFillThatIsRefusedGivesItsLeaseBack(t *testing.T) {
	n := things(connect(t, pannier.Options{}))
	huge := string(make([]byte, 5<<20))
	want(t, must(n.GetOrLoad(t.Context(), t.Name(), loads(huge))) == huge, true)
	want(t, must(n.GetOrLoad(t.Context(), t.Name(), loads("badly tagged"), pannier.Tags(huge[:2000]))), "badly tagged")
	want(t, must(n.GetOrLoad(t.Context(), t.Name(), loads("last"))), "last")
}

func TestACancellationAtAnyMomentLeavesNoLease(t *testing.T) {
	n := things(connect(t, pannier.Options{LoadTimeout: 20 * time.Second}))
	for i := range 200 {
		key := fmt.Sprint(t.Name(), i)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Duration(i)*2*time.Microsecond, cancel)
		_, err := n.GetOrLoad(ctx, key, func(ctx context.Context, _ string) (string, error) {
			<-ctx.Done()
			return "", ctx.Err()
		})
		wantError(t, err, context.Canceled)
		want(t, must(n.GetOrLoad(t.Context(), key, loads("second"))), "second")
	}
}

func TestALoaderThatAsksForItsOwnKeyRunsAtOnceAndAddsItsTags(t *testing.T) {
	n := things(connect(t, pannier.Options{}))
	inner := func(ctx context.Context, _ string) (string, error) {
		pannier.Annotate(ctx, pannier.Tags(t.Name()))
		return "inner", nil
	}
	outer := func(ctx context.Context, key string) (string, error) { return n.GetOrLoad(ctx, key, inner) }
	want(t, must(n.GetOrLoad(t.Context(), t.Name(), outer)), "inner")
	want(t, cached(t, n, t.Name()), "inner")
	must(n.Invalidate(t.Context(), pannier.Invalidation{Tags: []string{t.Name()}}))
	want(t, cached(t, n, t.Name()), "")

	var cycle pannier.Loader[string]
	cycle = func(ctx context.Context, key string) (string, error) { return n.GetOrLoad(ctx, key, cycle) }
	_, err := n.GetOrLoad(t.Context(), t.Name(), cycle)
	wantError(t, err, pannier.ErrInvalidRequest)
}

func TestAFailedRefreshServesWhatIsCached(t *testing.T) {
	n := pannier.NewNamespace(connect(t, pannier.Options{}), "refreshed", pannier.String())
	must(n.GetOrLoad(t.Context(), "a", loads("cached"), pannier.TTL(time.Millisecond)))
	hasFailed := false
	eventually(t, func() bool {
		want(t, must(n.GetOrLoad(t.Context(), "a", func(context.Context, string) (string, error) {
			hasFailed = true
			return "", errors.New("the source is down")
		})), "cached")
		return hasFailed
	})
}

func TestASilentSidecarLeavesPartOfTheCallersTimeForItsLoad(t *testing.T) {
	silent := must(net.Listen("unix", socketPath(t)))
	defer silent.Close()
	n := things(connect(t, pannier.Options{Address: "unix://" + silent.Addr().String()}))
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	want(t, must(n.GetOrLoad(ctx, "a", loads("loaded"))), "loaded")
}

func TestABatchThatIsCancelledAtAnyMomentLeavesNoLease(t *testing.T) {
	n := things(connect(t, pannier.Options{LoadTimeout: 20 * time.Second}))
	for i := range 100 {
		keys := []string{fmt.Sprint(t.Name(), i, "a"), fmt.Sprint(t.Name(), i, "b")}
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Duration(i)*5*time.Microsecond, cancel)
		_, err := n.GetOrLoadMany(ctx, keys, func(ctx context.Context, _ []string) (map[string]string, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		})
		wantError(t, err, context.Canceled)
		want(t, must(n.GetOrLoad(t.Context(), keys[1], loads("second"))), "second")
	}
}

func TestABatchLoaderGivesEachKeyItsOwnTags(t *testing.T) {
	ctx, n := t.Context(), things(connect(t, pannier.Options{}))
	a, b := t.Name()+"a", t.Name()+"b"
	must(n.GetOrLoadMany(ctx, []string{a, b}, func(ctx context.Context, _ []string) (map[string]string, error) {
		pannier.Annotate(ctx, pannier.Tags(t.Name()))
		pannier.AnnotateKey(ctx, a, pannier.Tags(a))
		// Its own key would otherwise wait for this very load.
		inner, err := n.GetOrLoad(ctx, b, loads("b"))
		return map[string]string{a: "a", b: inner}, err
	}))
	must(n.Invalidate(ctx, pannier.Invalidation{Tags: []string{a}}))
	want(t, cached(t, n, a)+cached(t, n, b), "b")
	must(n.Invalidate(ctx, pannier.Invalidation{Tags: []string{t.Name()}}))
	want(t, cached(t, n, b), "")
}

func TestWithNoSidecarACallerDoesNotTakeAnotherCodecsLoad(t *testing.T) {
	client, _ := connectAway(t)
	numbers, number := pannier.NewNamespace(client, "things", pannier.JSON[int]()), make(chan int)
	must(things(client).GetOrLoad(t.Context(), "a", func(context.Context, string) (string, error) {
		go func() { number <- must(numbers.GetOrLoad(t.Context(), "a", loads(7))) }()
		eventually(t, func() bool { return client.Stats().Fallbacks == 2 })
		return "seven", nil
	}))
	want(t, <-number, 7)
}

func TestALoadersOwnErrorIsNotCountedAsTheSidecars(t *testing.T) {
	client := connect(t, pannier.Options{})
	_, err := things(client).GetOrLoad(t.Context(), t.Name(), func(context.Context, string) (string, error) {
		return "", pannier.ErrUnreachable
	})
	wantError(t, err, pannier.ErrUnreachable)
	want(t, client.Stats(), pannier.Stats{Loads: 1, Connected: true})
}
