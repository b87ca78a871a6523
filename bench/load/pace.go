package main

import (
	"context"
	"encoding/binary"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// What is sent while the connections are still being made is not timed.
const runUp = time.Second

// One producer writes at a steady rate. The times run from its hand-over of a record to the consumer's receipt.
func pace() report {
	producer, began, times, sent := newProducer(kgo.MaxBufferedRecords(100_000)), time.Now(), []time.Duration{}, 0
	consumer := startReader(func(record *kgo.Record) {
		if sentAt := time.Duration(binary.BigEndian.Uint64(record.Value)); sentAt >= runUp {
			times = append(times, time.Since(began)-sentAt)
		}
	})
	for ; time.Since(began) < runUp+*duration; sent++ {
		value := make([]byte, recordBytes)
		binary.BigEndian.PutUint64(value, uint64(awaitTurn(began, time.Duration(sent)*time.Second/time.Duration(*rate))))
		producer.Produce(context.Background(), &kgo.Record{Partition: int32(sent % partitions), Value: value}, checkDelivery)
	}
	check(producer.Flush(context.Background()))
	consumer.finish(sent)
	return newReport(sent, time.Since(began), times)
}

// Returns the time that a record counts from. One that is held up counts from when it was due, so that no stall is hidden.
func awaitTurn(began time.Time, due time.Duration) time.Duration {
	// Go's own timers are good for a millisecond only.
	for time.Since(began) < due {
		early := syscall.NsecToTimespec(int64(due - time.Since(began)))
		_ = syscall.Nanosleep(&early, nil)
	}
	if now := time.Since(began); now-due < time.Millisecond {
		return now
	}
	return due
}
