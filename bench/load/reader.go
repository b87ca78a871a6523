package main

import (
	"context"
	"errors"
	"log"
	"math"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// reader consumes the whole topic in the background.
type reader struct {
	read, expected atomic.Int64
	stop           context.CancelFunc
	done           chan struct{}
}

func startReader(visit func(*kgo.Record), options ...kgo.Opt) *reader {
	client := newClient(append(options, kgo.ConsumeTopics(*topic))...)
	running, stop := context.WithCancel(context.Background())
	r := &reader{stop: stop, done: make(chan struct{})}
	r.expected.Store(math.MaxInt64)
	go func() {
		defer close(r.done)
		for r.read.Load() < r.expected.Load() && running.Err() == nil {
			fetches := client.PollFetches(running)
			if err := fetches.Err(); !errors.Is(err, context.Canceled) {
				check(err)
			}
			fetches.EachRecord(visit)
			r.read.Add(int64(fetches.NumRecords()))
		}
	}()
	return r
}

// finish waits until the reader has read the given number of records, and fails if it read more or fewer.
func (r *reader) finish(records int) {
	if r.expected.Store(int64(records)); r.read.Load() >= int64(records) {
		r.stop()
	}
	time.AfterFunc(2*time.Minute, r.stop)
	if <-r.done; r.read.Load() != int64(records) {
		log.Fatalf("%d records were written, and %d read", records, r.read.Load())
	}
}
