package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// steady has one producer write at a steady rate, without a consumer. Latency runs from Produce until the
// acknowledgement.
//
// The caller chooses which records are timed. The program prints the line "ready" once a second's worth of records has
// been acknowledged. A line on its standard input then starts the timing, and the end of that input ends the run.
func steady() report {
	var isTiming, hasEnded atomic.Bool
	go func() {
		input := bufio.NewReader(os.Stdin)
		must(input.ReadString('\n'))
		isTiming.Store(true)
		must(io.Copy(io.Discard, input))
		hasEnded.Store(true)
	}()

	var lock sync.Mutex
	var times []time.Duration
	acknowledged := 0
	producer := newProducer(kgo.MaxBufferedRecords(100_000))
	value := make([]byte, recordBytes)
	began := time.Now()
	sent := 0
	for ; !hasEnded.Load(); sent++ {
		sentAt := awaitTurn(began, time.Duration(sent)*time.Second/time.Duration(*rate))
		isTimed := isTiming.Load()
		record := &kgo.Record{Partition: int32(sent % *partitions), Value: value}
		producer.Produce(context.Background(), record, func(_ *kgo.Record, err error) {
			check(err)
			lock.Lock()
			defer lock.Unlock()
			if isTimed {
				times = append(times, time.Since(began)-sentAt)
			}
			acknowledged++
			if acknowledged == *rate {
				fmt.Println("ready")
			}
		})
	}
	check(producer.Flush(context.Background()))
	lock.Lock()
	defer lock.Unlock()
	return newReport(sent, time.Since(began), times)
}
