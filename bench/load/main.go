// The load generator of the performance and queues benchmarks, on franz-go.
//
// Usage: load [FLAGS] stream|fill|blank|wait|transact|pace|steady|enqueue|drain|dispatch
//
// It prints its measurements as JSON. Every mode except fill, blank, steady and enqueue fails unless a consumer gets
// each record once.
package main

import (
	"encoding/json"
	"flag"
	"log"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var (
	servers    = flag.String("servers", "", "the brokers, separated by commas")
	topic      = flag.String("topic", "", "a topic, which is empty unless -existing is given")
	partitions = flag.Int("partitions", 6, "how many partitions the topic has")
	isRandom   = flag.Bool("random", false, "for wait and transact: whether to pick each record's partition at random")
	duration   = flag.Duration("duration", 0, "how long to write for")
	producers  = flag.Int("producers", 1, "for wait and transact")
	records    = flag.Int("records", 0, "for stream, fill and blank: the most to write; for enqueue and drain: the backlog")
	batch      = flag.Int("batch", 0, "for stream, fill and blank: the bytes in a batch, before compression")
	zstd       = flag.Bool("zstd", false, "for stream, fill and blank: whether to compress")
	rate       = flag.Int("rate", 0, "for pace, steady and dispatch: records a second")
	keys       = flag.Int("keys", 0, "how many keys to pick from at random; fill also takes 0, for records without keys")
	existing   = flag.Int("existing", 0, "for wait and transact: how many records the topic already holds")
	isUnread   = flag.Bool("unread", false, "for wait and transact: whether to skip reading the records back")
	groups     = flag.String("groups", "", "for drain and dispatch: the share groups, separated by commas")
	workers    = flag.Int("workers", 1, "for drain and dispatch: the members of each group")
	isSingly   = flag.Bool("singly", false, "for drain and dispatch: whether to fetch and accept one record at a time")
	isOrdered  = flag.Bool("ordered", false, "for drain and dispatch: whether to fail if a key's records are out of order")
)

// report is the program's output. Fastest, Median and P99 are latencies in milliseconds.
type report struct {
	Records int     `json:"records"`
	Seconds float64 `json:"seconds"`
	Fastest float64 `json:"fastest"`
	Median  float64 `json:"median"`
	P99     float64 `json:"p99"`
}

func main() {
	flag.Parse()
	loads := map[string]func() report{"stream": stream, "fill": fill, "blank": blank,
		"wait": wait, "transact": transact, "pace": pace, "steady": steady,
		"enqueue": enqueue, "drain": drain, "dispatch": dispatch}
	load, isKnown := loads[flag.Arg(0)]
	if !isKnown {
		log.Fatalf("there is no load named %q", flag.Arg(0))
	}
	check(json.NewEncoder(os.Stdout).Encode(load()))
}

func newReport(records int, elapsed time.Duration, times []time.Duration) report {
	measured := report{Records: records, Seconds: elapsed.Seconds()}
	if slices.Sort(times); len(times) > 0 {
		measured.Fastest = 1e3 * times[0].Seconds()
		measured.Median, measured.P99 = 1e3*times[len(times)/2].Seconds(), 1e3*times[len(times)*99/100].Seconds()
	}
	return measured
}

// newProducer creates a producer that keeps the client's defaults of idempotence and acks=all.
func newProducer(options ...kgo.Opt) *kgo.Client {
	usual := []kgo.Opt{kgo.DefaultProduceTopic(*topic), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression())}
	return newClient(append(usual, options...)...)
}

func newClient(options ...kgo.Opt) *kgo.Client {
	return must(kgo.NewClient(append(options, kgo.SeedBrokers(strings.Split(*servers, ",")...))...))
}

func checkDelivery(_ *kgo.Record, err error) {
	check(err)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
