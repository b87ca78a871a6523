// The transactions benchmark's load, from franz-go: load BOOTSTRAP TOPIC DURATION.
//
// It prints how many transactions committed, and then the median and the 99th percentile, in milliseconds, of the commit
// alone and of the whole transaction. It fails unless a read_committed consumer gets every record.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	producers  = 8
	partitions = 6
)

func main() {
	seeds, topic := kgo.SeedBrokers(strings.Split(os.Args[1], ",")...), os.Args[2]
	duration := must(time.ParseDuration(os.Args[3]))
	var commits, wholes [producers][]time.Duration
	var ready, done sync.WaitGroup
	ready.Add(producers)
	for number := range producers {
		done.Go(func() {
			client := must(kgo.NewClient(seeds, kgo.TransactionalID(fmt.Sprint("producer-", number)),
				kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0),
				kgo.ProducerBatchCompression(kgo.NoCompression())))
			defer client.Close()
			_, _, err := client.ProducerID(context.Background())
			check(err)
			ready.Done()
			ready.Wait()
			for end, turn := time.Now().Add(duration), number; time.Now().Before(end); turn++ {
				commit, whole := transact(client, topic, int32(turn%partitions))
				commits[number], wholes[number] = append(commits[number], commit), append(wholes[number], whole)
			}
		})
	}
	done.Wait()
	count := len(slices.Concat(commits[:]...))
	readAll(seeds, topic, count)
	fmt.Println(count, percentiles(commits[:]), percentiles(wholes[:]))
}

func transact(client *kgo.Client, topic string, partition int32) (commit, whole time.Duration) {
	began, record := time.Now(), &kgo.Record{Topic: topic, Partition: partition, Value: make([]byte, 100)}
	check(client.BeginTransaction())
	check(client.ProduceSync(context.Background(), record).FirstErr())
	written := time.Now()
	check(client.EndTransaction(context.Background(), kgo.TryCommit))
	return time.Since(written), time.Since(began)
}

func readAll(seeds kgo.Opt, topic string, left int) {
	client := must(kgo.NewClient(seeds, kgo.ConsumeTopics(topic), kgo.FetchIsolationLevel(kgo.ReadCommitted())))
	defer client.Close()
	patience, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for left > 0 {
		fetches := client.PollFetches(patience)
		check(fetches.Err())
		left -= fetches.NumRecords()
	}
	if left < 0 {
		log.Fatalf("%d records too many", -left)
	}
}

func percentiles(times [][]time.Duration) string {
	sorted := slices.Sorted(slices.Values(slices.Concat(times...)))
	if len(sorted) == 0 {
		return "0 0"
	}
	at := func(percent int) float64 { return 1e3 * sorted[len(sorted)*percent/100].Seconds() }
	return fmt.Sprintf("%.3f %.3f", at(50), at(99))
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
