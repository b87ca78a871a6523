package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// wait runs producers that each wait for one record's acknowledgement before they send the next.
func wait() report {
	return takeTurns(func(int) *kgo.Client { return newProducer() }, func(client *kgo.Client, record *kgo.Record) time.Duration {
		began := time.Now()
		check(client.ProduceSync(context.Background(), record).FirstErr())
		return time.Since(began)
	})
}

// transact runs producers that write one record per transaction. The reported latencies are those of the commits.
func transact() report {
	open := func(number int) *kgo.Client { return newProducer(kgo.TransactionalID(fmt.Sprint("producer-", number))) }
	return takeTurns(open, func(client *kgo.Client, record *kgo.Record) time.Duration {
		check(client.BeginTransaction())
		check(client.ProduceSync(context.Background(), record).FirstErr())
		written := time.Now()
		check(client.EndTransaction(context.Background(), kgo.TryCommit))
		return time.Since(written)
	})
}

// takeTurns runs producers that each write 100-byte records to the partitions in round-robin order or at random.
// Afterwards, it reads all records back, unless -unread is given.
func takeTurns(open func(int) *kgo.Client, write func(*kgo.Client, *kgo.Record) time.Duration) report {
	clients, times, value := make([]*kgo.Client, *producers), make([][]time.Duration, *producers), make([]byte, 100)
	var all sync.WaitGroup
	for number := range clients {
		all.Go(func() {
			clients[number] = open(number)
			_, _, err := clients[number].ProducerID(context.Background())
			check(err)
		})
	}
	all.Wait()
	began := time.Now()
	for number, client := range clients {
		all.Go(func() {
			for turn := number; time.Since(began) < *duration; turn++ {
				partition := turn % *partitions
				if *isRandom {
					partition = rand.IntN(*partitions)
				}
				times[number] = append(times[number], write(client, &kgo.Record{Partition: int32(partition), Value: value}))
			}
		})
	}
	all.Wait()
	elapsed, written := time.Since(began), slices.Concat(times...)
	if !*isUnread {
		startReader(func(*kgo.Record) {}, kgo.FetchIsolationLevel(kgo.ReadCommitted())).finish(*existing + len(written))
	}
	return newReport(len(written), elapsed, written)
}
