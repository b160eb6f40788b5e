package pannier_test

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"pannier"
)

// These tests need a sidecar, so tests/clients/test_go.py runs them.
func sidecarSetting(t *testing.T, name string) string {
	value := os.Getenv(name)
	if value == "" {
		t.Fatalf("$%s is not set: run pytest tests/clients/test_go.py", name)
	}
	return value
}

func connect(t *testing.T, options pannier.Options) *pannier.Client {
	if options.Address == "" {
		options.Address = sidecarSetting(t, "PANNIER_ADDRESS")
	}
	options.Logger = slog.New(slog.DiscardHandler)
	client := must(pannier.NewClient(options))
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func things(client *pannier.Client) *pannier.Namespace[string] {
	return pannier.NewNamespace(client, "things", pannier.String())
}

// connectAway returns a client whose sidecar is away until comeBack is called.
func connectAway(t *testing.T) (client *pannier.Client, comeBack func()) {
	link := socketPath(t)
	socket := strings.TrimPrefix(sidecarSetting(t, "PANNIER_ADDRESS"), "unix://")
	return connect(t, pannier.Options{Address: "unix://" + link, ConnectWait: -1}), func() {
		wantError(t, os.Symlink(socket, link), nil)
	}
}

// socketPath is shorter than a path in t.TempDir, which may be too long for a socket.
func socketPath(t *testing.T) string {
	folder := must(os.MkdirTemp("", ""))
	t.Cleanup(func() { _ = os.RemoveAll(folder) })
	return filepath.Join(folder, "s")
}

func invalidate(ctx context.Context, n *pannier.Namespace[string], keys ...string) error {
	_, err := n.Invalidate(ctx, pannier.Invalidation{Keys: keys})
	return err
}

func loads[T any](value T) pannier.Loader[T] {
	return func(context.Context, string) (T, error) { return value, nil }
}

// cached returns "" if the key has no value.
func cached(t *testing.T, n *pannier.Namespace[string], key string) string {
	t.Helper()
	value, _, err := n.Get(t.Context(), key)
	wantError(t, err, nil)
	return value
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func want[T comparable](t *testing.T, got, wanted T) {
	t.Helper()
	if got != wanted {
		t.Fatalf("got %v, want %v", got, wanted)
	}
}

func wantError(t *testing.T, got, wanted error) {
	t.Helper()
	if !errors.Is(got, wanted) {
		t.Fatalf("got the error %v, want %v", got, wanted)
	}
}

func eventually(t *testing.T, isTrue func() bool) {
	t.Helper()
	for began := time.Now(); !isTrue(); time.Sleep(5 * time.Millisecond) {
		if time.Since(began) > 20*time.Second {
			t.Fatal("never true")
		}
	}
}
