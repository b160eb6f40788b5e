// Cache-aside with the Go package. Start `pannier serve --config examples/languages.yaml`, then
// `go run -C examples/go .`
package main

import (
	"context"
	"fmt"
	"log"

	"pannier"
)

func main() {
	client, err := pannier.NewClient(pannier.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	ctx, profiles := context.Background(), pannier.NewNamespace(client, "profiles", pannier.String())

	loads := 0
	show := func() {
		profile, err := profiles.GetOrLoad(ctx, "ada", func(_ context.Context, key string) (string, error) {
			loads++
			return fmt.Sprintf("%s, load %d", key, loads), nil
		})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(profile)
	}
	show()
	show()
	if _, err := profiles.Invalidate(ctx, pannier.Invalidation{Keys: []string{"ada"}}); err != nil {
		log.Print(err) // The client keeps it, and sends it when the sidecar is back.
	}
	show()
}
