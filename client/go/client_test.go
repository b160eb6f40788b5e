package pannier_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"path"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/tap"

	"pannier"
	pb "pannier/v1"
)

func TestBadOptionsAreRefused(t *testing.T) {
	for _, options := range []pannier.Options{
		{Address: "unix://"}, {Address: "localhost"}, {Address: ":7420"}, {Address: "localhost:0"},
		{Address: "http://localhost:7420"}, {Timeout: -1}, {Token: "a\nb"},
	} {
		if _, err := pannier.NewClient(options); err == nil {
			t.Errorf("%+v was accepted", options)
		}
	}
}

func TestAGuardedAddressTakesATokenAndTLS(t *testing.T) {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(sidecarSetting(t, "GUARDED_CERTIFICATE"))))
	options := pannier.Options{Address: sidecarSetting(t, "GUARDED_ADDRESS"), TLS: &tls.Config{RootCAs: roots}}
	_, _, err := things(connect(t, options)).Get(t.Context(), t.Name())
	wantError(t, err, pannier.ErrInvalidRequest)
	options.Token = sidecarSetting(t, "GUARDED_TOKEN")
	n := things(connect(t, options))
	must(n.Set(t.Context(), t.Name(), "value"))
	want(t, cached(t, n, t.Name()), "value")
}

func TestWhatCannotBeSentIsInvalidAndHarmsNoOtherCall(t *testing.T) {
	ctx, n := t.Context(), things(connect(t, pannier.Options{}))
	for _, key := range []string{"\xff", strings.Repeat("k", 5<<20)} {
		_, _, err := n.Get(ctx, key)
		wantError(t, err, pannier.ErrInvalidRequest)
		_, err = n.GetOrLoad(ctx, key, loads(""))
		wantError(t, err, pannier.ErrInvalidRequest)
		wantError(t, invalidate(ctx, n, key), pannier.ErrInvalidRequest)
	}
	_, err := n.GetMany(ctx, []string{"\xff"})
	wantError(t, err, pannier.ErrInvalidRequest)
	_, err = n.Invalidate(ctx, pannier.Invalidation{MinVersions: map[string]uint64{"a": 1}})
	wantError(t, err, pannier.ErrInvalidRequest)
	for _, option := range []pannier.Option{pannier.Tags("\xff"), pannier.TTL(-1)} {
		_, err = n.Set(ctx, t.Name(), "value", option)
		wantError(t, err, pannier.ErrInvalidRequest)
	}
	_, err = n.Set(ctx, t.Name(), strings.Repeat("v", 5<<20))
	wantError(t, err, pannier.ErrLimitExceeded)
	want(t, cached(t, n, t.Name()), "")
}

func TestASetAsOfAMissIsStoredUnlessTheKeyChangedSince(t *testing.T) {
	ctx, n, key := t.Context(), things(connect(t, pannier.Options{})), t.Name()
	early := must(n.Read(ctx, key))
	wantError(t, invalidate(ctx, n, key), nil)
	late := must(n.Read(ctx, key))
	want(t, must(n.Set(ctx, key, "old", pannier.AsOf(early.AsOf))).Applied, false)
	want(t, must(n.Set(ctx, key, "new", pannier.AsOf(late.AsOf), pannier.Version(3))).Applied, true)
	want(t, must(n.Read(ctx, key)), pannier.Reply[string]{Value: "new", Found: true, Version: 3})
}

func TestAWritersSetLeavesNoOlderValueAndAnAuthoritativeOneIsNotHeldOff(t *testing.T) {
	ctx, n, key := t.Context(), things(connect(t, pannier.Options{})), t.Name()
	miss := pannier.AsOf(must(n.Read(ctx, key)).AsOf)
	must(n.Set(ctx, key, "a reader's", miss))
	must(n.Set(ctx, key, "a writer's", miss, pannier.FromWriter()))
	want(t, cached(t, n, key), "")
	wantError(t, invalidate(ctx, n, key), nil)
	must(n.Set(ctx, key, "session", pannier.Authoritative()))
	want(t, cached(t, n, key), "session")
}

func TestAConsistencyTokenGoesPastTheNearCache(t *testing.T) {
	n := things(connect(t, pannier.Options{}))
	must(n.Set(t.Context(), t.Name(), "value"))
	want(t, cached(t, n, t.Name()), "value")
	_, _, err := n.Get(pannier.WithConsistencyToken(t.Context(), "malformed"), t.Name())
	wantError(t, err, pannier.ErrInvalidRequest)
}

func TestTheNearCacheStaysWithinItsBound(t *testing.T) {
	const bound = 1 << 20
	n := things(connect(t, pannier.Options{NearCacheBytes: bound}))
	var keys []string
	for i := range 100 {
		keys = append(keys, fmt.Sprint(t.Name(), i))
		must(n.Set(t.Context(), keys[i], strings.Repeat("v", bound/10)))
	}
	before := liveBytes()
	want(t, len(must(n.GetMany(t.Context(), keys))), len(keys))
	if growth := liveBytes() - before; growth < bound/2 || growth > 2*bound {
		t.Fatalf("the heap grew by %d bytes", growth)
	}
}

// tests/clients/test_go.py checks that the sidecar's metrics count all of these reads.
func TestNearHitsAreReported(t *testing.T) {
	n := pannier.NewNamespace(connect(t, pannier.Options{}), "counted", pannier.String())
	for range 2 {
		must(n.Set(t.Context(), "a", "value"))
		for range 50 {
			want(t, cached(t, n, "a"), "value")
		}
	}
}

func liveBytes() int {
	runtime.GC()
	runtime.GC() // The second empties the pools of buffers.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestAnInvalidationWhoseContextHasEndedIsStillSent(t *testing.T) {
	n, other := things(connect(t, pannier.Options{})), things(connect(t, pannier.Options{}))
	must(n.Set(t.Context(), t.Name(), "old"))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, invalidate(ctx, n, t.Name()), context.Canceled)
	eventually(t, func() bool { return cached(t, other, t.Name()) == "" })
}

func TestKeptInvalidationsPrecedeAReadAndSurviveABadNeighbour(t *testing.T) {
	ctx, key := t.Context(), t.Name()
	must(things(connect(t, pannier.Options{})).Set(ctx, key, "old"))
	client, comeBack := connectAway(t)
	n := things(client)
	wantError(t, invalidate(ctx, n, "", key, strings.Repeat("k", 2000)), pannier.ErrUnreachable)
	wantError(t, invalidate(ctx, pannier.NewNamespace(client, "unknown", pannier.String()), key), pannier.ErrUnreachable)
	comeBack()
	want(t, cached(t, n, key), "")
	wantError(t, client.Close(), nil)
}

func TestTooManyKeptKeysBecomeTheirNamespaceButKeepMinimumVersions(t *testing.T) {
	ctx := t.Context()
	direct := pannier.NewNamespace(connect(t, pannier.Options{}), "flooded", pannier.String())
	must(direct.Set(ctx, "bystander", "old"))
	client, comeBack := connectAway(t)
	n := pannier.NewNamespace(client, "flooded", pannier.String())
	change := pannier.Invalidation{Keys: []string{"versioned"}, MinVersions: map[string]uint64{"versioned": 5}}
	for i := range 5000 {
		change.Keys = append(change.Keys, fmt.Sprintf("%01000d", i))
	}
	_, err := n.Invalidate(ctx, change)
	wantError(t, err, pannier.ErrUnreachable)
	comeBack()
	want(t, cached(t, n, "bystander"), "")
	must(n.GetOrLoad(ctx, "versioned", loads("lagging"), pannier.Version(4)))
	want(t, cached(t, n, "versioned"), "")
}

func TestCloseSendsWhatIsKeptOrSaysThatItIsLost(t *testing.T) {
	direct := things(connect(t, pannier.Options{}))
	must(direct.Set(t.Context(), t.Name(), "old"))
	client, _ := connectAway(t)
	wantError(t, invalidate(t.Context(), things(client), t.Name()), pannier.ErrUnreachable)
	wantError(t, client.Close(), pannier.ErrUnreachable)
	want(t, client.Stats(), pannier.Stats{Errors: 1, LostInvalidations: 1})

	client, comeBack := connectAway(t)
	wantError(t, invalidate(t.Context(), things(client), t.Name()), pannier.ErrUnreachable)
	comeBack()
	wantError(t, client.Close(), nil)
	want(t, cached(t, direct, t.Name()), "")
}

func TestCloseEndsEveryGoroutineAndLaterCall(t *testing.T) {
	before := runtime.NumGoroutine()
	client := connect(t, pannier.Options{Timeout: time.Hour})
	must(things(client).GetOrLoad(t.Context(), t.Name(), loads("value")))
	want(t, cached(t, things(client), t.Name()), "value")
	wantError(t, client.Close(), nil)
	_, _, err := things(client).Get(t.Context(), t.Name())
	wantError(t, err, pannier.ErrClosed)
	eventually(t, func() bool { return runtime.NumGoroutine() <= before })
}

func TestAnInvalidationAfterCloseIsCountedAsLost(t *testing.T) {
	client := connect(t, pannier.Options{})
	wantError(t, client.Close(), nil)
	wantError(t, invalidate(t.Context(), things(client), "a", "b"), pannier.ErrClosed)
	want(t, client.Stats(), pannier.Stats{LostInvalidations: 2})
}

func TestSetManyFailsOnlyTheKeysThatCannotBeSent(t *testing.T) {
	n := things(connect(t, pannier.Options{}))
	values := map[string]string{t.Name(): "value", "\xff": "", "huge": strings.Repeat("v", 5<<20)}
	results, err := n.SetMany(t.Context(), values, pannier.TTL(pannier.Forever))
	failures := err.(*pannier.PartialError).Failures
	wantError(t, failures["\xff"], pannier.ErrInvalidRequest)
	wantError(t, failures["huge"], pannier.ErrLimitExceeded)
	want(t, len(results) == 1 && results[t.Name()].Applied, true)
	want(t, cached(t, n, t.Name()), "value")
}

// A listener notes each call's metadata, and implements only what a client needs to connect.
type listener struct {
	pb.UnimplementedCacheServiceServer
	heard sync.Map
}

func (*listener) Describe(context.Context, *pb.DescribeRequest) (*pb.DescribeResponse, error) {
	return &pb.DescribeResponse{MaxMessageBytes: 1 << 20, MaxKeysPerCall: 10}, nil
}

func (*listener) GetStream(stream pb.CacheService_GetStreamServer) error {
	<-stream.Context().Done()
	return nil
}

func (l *listener) note(ctx context.Context, info *tap.Info) (context.Context, error) {
	l.heard.Store(path.Base(info.FullMethodName), info.Header)
	return ctx, nil
}

func TestTheCallersOutgoingMetadataStaysOut(t *testing.T) {
	l, socket := &listener{}, must(net.Listen("unix", socketPath(t)))
	server := grpc.NewServer(grpc.InTapHandle(l.note))
	pb.RegisterCacheServiceServer(server, l)
	go server.Serve(socket)
	defer server.Stop()

	n := things(connect(t, pannier.Options{Address: "unix://" + socket.Addr().String()}))
	ctx := metadata.NewOutgoingContext(t.Context(), metadata.Pairs("authorization", "Bearer secret"))
	ctx = metadata.AppendToOutgoingContext(ctx, "cookie", "secret")
	_, _ = n.GetMany(ctx, []string{"a"})
	_, _ = n.Delete(ctx, pannier.Deletion{Key: "a"})
	_, _ = n.Prewarm(ctx, []string{"a"}, pannier.PrewarmOptions{})
	_ = invalidate(ctx, n, "a")
	for _, method := range []string{"Describe", "GetMany", "Delete", "Prewarm", "Invalidate"} {
		if heard, ok := l.heard.Load(method); !ok || strings.Contains(fmt.Sprint(heard), "secret") {
			t.Errorf("%s came with %v", method, heard)
		}
	}
}
