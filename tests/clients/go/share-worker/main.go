// Share-worker is the worker that tests/clients/share_workers.rs describes, with franz-go.
package main

import (
	"context"
	"fmt"
	"log"
	"strings"
	"time"

	"floodmark/clients/tour"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	ctx := context.Background()
	client := tour.Must(kgo.NewClient(
		kgo.SeedBrokers(tour.Servers...),
		kgo.ShareGroup("workers"),
		kgo.ConsumeTopics("jobs"),
		kgo.FetchMaxWait(100*time.Millisecond),
	))
	for {
		fetches := client.PollFetches(ctx)
		fetches.EachError(func(_ string, partition int32, err error) { log.Printf("partition %d: %v", partition, err) })
		for _, record := range fetches.Records() {
			fmt.Printf("job %s %d\n", record.Value, record.DeliveryCount())
			if strings.HasSuffix(string(record.Value), "0") && record.DeliveryCount() == 1 {
				record.Ack(kgo.AckRelease)
			} else {
				record.Ack(kgo.AckAccept)
			}
		}
		tour.Check(client.FlushAcks(ctx))
	}
}
