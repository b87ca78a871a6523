package main

import (
	"context"
	"encoding/binary"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// Records that are sent during runUp are not timed, because the connections are still being set up.
const runUp = time.Second

// pace has one producer write at a steady rate. Latency runs from Produce until the consumer has the record.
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
		producer.Produce(context.Background(), &kgo.Record{Partition: int32(sent % *partitions), Value: value}, checkDelivery)
	}
	check(producer.Flush(context.Background()))
	consumer.finish(sent)
	return newReport(sent, time.Since(began), times)
}

// awaitTurn sleeps until a record is due, and returns the time from which its latency counts. A record that is late
// counts from when it was due, so that a stall of the producer is not hidden.
func awaitTurn(began time.Time, due time.Duration) time.Duration {
	// Go's own timers are only accurate to a millisecond. If a signal interrupts the sleep, the loop sleeps again.
	for time.Since(began) < due {
		early := syscall.NsecToTimespec(int64(due - time.Since(began)))
		_ = syscall.Nanosleep(&early, nil)
	}
	if now := time.Since(began); now-due < time.Millisecond {
		return now
	}
	return due
}
