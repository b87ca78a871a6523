package main

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// A job is a record for a share group. The batch size is the default of Kafka's Java producer.
const jobBytes, jobBatchBytes = 100, 16 << 10

// newJob makes the record with the given number. All records of a key go to one partition.
func newJob(number int, sentAt time.Duration) *kgo.Record {
	key := rand.IntN(*keys)
	value := make([]byte, jobBytes)
	binary.BigEndian.PutUint64(value, uint64(number))
	binary.BigEndian.PutUint64(value[8:], uint64(sentAt))
	return &kgo.Record{Partition: int32(key % *partitions), Key: binary.BigEndian.AppendUint32(nil, uint32(key)), Value: value}
}

func jobKey(job *kgo.Record) uint32 {
	return binary.BigEndian.Uint32(job.Key)
}

func jobNumber(job *kgo.Record) int64 {
	return int64(binary.BigEndian.Uint64(job.Value))
}

func jobSentAt(job *kgo.Record) time.Duration {
	return time.Duration(binary.BigEndian.Uint64(job.Value[8:]))
}

// enqueue writes the backlog that drain consumes.
func enqueue() report {
	producer := newProducer(kgo.ProducerBatchMaxBytes(jobBatchBytes), kgo.ProducerLinger(100*time.Millisecond),
		kgo.MaxBufferedRecords(100_000))
	began := time.Now()
	for number := range *records {
		producer.Produce(context.Background(), newJob(number, 0), checkDelivery)
	}
	check(producer.Flush(context.Background()))
	return newReport(*records, time.Since(began), nil)
}

// drain has each group accept the whole backlog. The report counts a record once for each group.
func drain() report {
	queues := joinQueues(*records)
	awaitStart()
	began := time.Now()
	for _, queue := range queues {
		queue.start(func(*kgo.Record) {})
	}
	for _, queue := range queues {
		queue.awaitAllAccepted()
	}
	return newReport(len(queues)**records, time.Since(began), nil)
}

// dispatch has one producer write at a steady rate while the workers accept. Latency runs from Produce until a worker
// has the record.
func dispatch() report {
	total := int((runUp + *duration).Seconds() * float64(*rate))
	queues := joinQueues(total)
	producer := newProducer(kgo.MaxBufferedRecords(100_000))
	awaitStart()

	var lock sync.Mutex
	var times []time.Duration
	began := time.Now()
	for _, queue := range queues {
		queue.start(func(job *kgo.Record) {
			if sentAt := jobSentAt(job); sentAt >= runUp {
				latency := time.Since(began) - sentAt
				lock.Lock()
				defer lock.Unlock()
				times = append(times, latency)
			}
		})
	}
	for number := range total {
		sentAt := awaitTurn(began, time.Duration(number)*time.Second/time.Duration(*rate))
		producer.Produce(context.Background(), newJob(number, sentAt), checkDelivery)
	}
	check(producer.Flush(context.Background()))
	for _, queue := range queues {
		queue.awaitAllAccepted()
	}
	lock.Lock()
	defer lock.Unlock()
	return newReport(len(queues)*total, time.Since(began), times)
}
