// go-redis's part in tests/clients/test_redis_clients.py, which has what it must print.
package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

var (
	ctx      = context.Background()
	getCalls = regexp.MustCompile(`cmdstat_get:calls=(\d+)`)
)

func main() {
	protocol := must(strconv.Atoi(os.Args[3]))
	app := redis.NewClient(&redis.Options{Addr: "127.0.0.1:" + os.Args[1], Protocol: protocol})
	otherPod := redis.NewClient(&redis.Options{Addr: "127.0.0.1:" + os.Args[2], Protocol: protocol})
	get := func(key string) string { return must(app.Get(ctx, key).Result()) }

	fmt.Println("protocol:", must(app.ClientInfo(ctx).Result()).Resp)
	must(app.Set(ctx, "price", "old", 0).Result())
	readOften(app, otherPod)

	must(otherPod.Set(ctx, "price", "new", 0).Result())
	for get("price") == "old" {
	}
	fmt.Println("another pod's write:", get("price"))

	must(app.Set(ctx, "count", 1, 0).Result())
	batch := app.Pipeline()
	before, sum, after := batch.Get(ctx, "count"), batch.Incr(ctx, "count"), batch.Get(ctx, "count")
	must(batch.Exec(ctx))
	fmt.Println("pipeline:", before.Val(), sum.Val(), after.Val())

	get("count")
	batch = app.TxPipeline()
	sum, after = batch.Incr(ctx, "count"), batch.Get(ctx, "count")
	must(batch.Exec(ctx))
	fmt.Printf("transaction: %d %s, then %s\n", sum.Val(), after.Val(), get("count"))

	raceTransaction(app, otherPod)

	get("count")
	script := redis.NewScript("return redis.call('INCR', KEYS[1])")
	returned := must(script.Run(ctx, app, []string{"count"}).Int())
	fmt.Printf("script: %d, then %s\n", returned, get("count"))

	subscriber := app.Subscribe(ctx, "news")
	must(subscriber.Receive(ctx))
	must(app.Publish(ctx, "news", "hello").Result())
	fmt.Println("message:", must(subscriber.ReceiveMessage(ctx)).Payload)

	popped := make(chan []string)
	go func() { popped <- must(app.BLPop(ctx, 0, "jobs").Result()) }()
	for !strings.Contains(must(otherPod.Info(ctx, "clients").Result()), "blocked_clients:1") {
	}
	meanwhile := get("price")
	must(app.RPush(ctx, "jobs", "job").Result())
	fmt.Printf("blocking pop: %s, after a read of %s\n", (<-popped)[1], meanwhile)

	readOften(app, otherPod)
}

func readOften(app, otherPod *redis.Client) {
	before, seen := getsInRedis(otherPod), map[string]bool{}
	for range 100 {
		values := []string{must(app.Get(ctx, "price").Result())}
		for _, value := range must(app.MGet(ctx, "price", "missing").Result()) {
			if value == nil {
				value = "absent"
			}
			values = append(values, value.(string))
		}
		seen[strings.Join(values, " ")] = true
	}
	fmt.Printf("100 rounds of GET and MGET: %s, with %d GETs in Redis\n",
		strings.Join(slices.Sorted(maps.Keys(seen)), ","), getsInRedis(otherPod)-before)
}

func getsInRedis(client *redis.Client) int {
	match := getCalls.FindStringSubmatch(must(client.Info(ctx, "commandstats").Result()))
	if match == nil {
		return 0
	}
	return must(strconv.Atoi(match[1]))
}

func raceTransaction(app, otherPod *redis.Client) {
	var watched string
	err := app.Watch(ctx, func(tx *redis.Tx) error {
		must(otherPod.Set(ctx, "count", 10, 0).Result())
		watched = must(tx.Get(ctx, "count").Result())
		batch := tx.TxPipeline()
		batch.Incr(ctx, "count")
		_, err := batch.Exec(ctx)
		return err
	}, "count")
	outcome := fmt.Sprint(err)
	if errors.Is(err, redis.TxFailedErr) {
		outcome = "aborted"
	}
	fmt.Printf("transaction after another pod's write: %s, then %s\n", outcome, watched)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
