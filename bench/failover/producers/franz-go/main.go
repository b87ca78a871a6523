// The failover benchmark's producer program for franz-go. ../mod.rs describes its input and output.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	partitions = 12
	interval   = 10 * time.Millisecond
	flushTime  = 30 * time.Second
)

var value = make([]byte, 100)

func main() {
	orders := make(chan string)
	go func() {
		defer close(orders)
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			orders <- lines.Text()
		}
	}()
	out := &reports{buffer: bufio.NewWriter(os.Stdout)}
	for order := range orders {
		words := strings.Fields(order)
		client, err := connect(words[0], words[2:])
		if err != nil {
			log.Fatal(err)
		}
		writeUntil(orders, client, words[1], out)
		out.add("stopped")
		out.flush()
	}
}

// connect creates a producer. Idempotence and acks=all are the client's defaults.
func connect(bootstrap string, timeoutMs []string) (*kgo.Client, error) {
	options := []kgo.Opt{
		kgo.SeedBrokers(strings.Split(bootstrap, ",")...),
		kgo.RecordPartitioner(kgo.ManualPartitioner()),
	}
	if len(timeoutMs) > 0 {
		timeout, err := time.ParseDuration(timeoutMs[0] + "ms")
		if err != nil {
			return nil, err
		}
		// The client gives up on a write after ProduceRequestTimeout plus RequestTimeoutOverhead, so each gets half.
		options = append(options,
			kgo.DialTimeout(timeout), kgo.ProduceRequestTimeout(timeout/2), kgo.RequestTimeoutOverhead(timeout/2))
	}
	return kgo.NewClient(options...)
}

// writeUntil writes until a line arrives on stop. It then closes the client, and returns once every record has been
// reported as acknowledged or failed.
func writeUntil(stop <-chan string, client *kgo.Client, topic string, out *reports) {
	var unreported sync.WaitGroup
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			for partition := range int32(partitions) {
				record, sent := &kgo.Record{Topic: topic, Partition: partition, Value: value}, time.Now()
				unreported.Add(1)
				// Produce would block at a full buffer, and so hold up the healthy partitions too.
				client.TryProduce(context.Background(), record, func(_ *kgo.Record, err error) {
					defer unreported.Done()
					if err != nil {
						out.add("failed", strings.ReplaceAll(err.Error(), "\n", " "))
						return
					}
					out.add("acknowledged", partition, sent.UnixMicro(), time.Now().UnixMicro())
				})
			}
			out.flush()
		case <-stop:
			flushContext, cancel := context.WithTimeout(context.Background(), flushTime)
			defer cancel()
			_ = client.Flush(flushContext) // If this times out, Close reports the remaining records as failed.
			client.Close()
			unreported.Wait()
			return
		}
	}
}

// reports buffers lines from several goroutines.
type reports struct {
	mutex  sync.Mutex
	buffer *bufio.Writer
}

func (r *reports) add(words ...any) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	fmt.Fprintln(r.buffer, words...)
}

func (r *reports) flush() {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if err := r.buffer.Flush(); err != nil {
		log.Fatal(err)
	}
}
