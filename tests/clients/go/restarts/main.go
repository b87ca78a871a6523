// Restarts writes and reads the topic t with franz-go, and checks its latest offset, until a stop file exists. It fails
// if the client reports data loss, if a record is missing or repeated, or if the latest offset goes backwards.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"floodmark/clients/tour"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func main() {
	ctx, seeds := context.Background(), kgo.SeedBrokers(tour.Servers...)
	client := tour.Must(kgo.NewClient(seeds, kgo.ConsumeTopics("t"), kgo.ProducerLinger(0), kgo.StopProducerOnDataLossDetected()))
	latest := kmsg.NewListOffsetsRequestTopicPartition()
	latest.Timestamp = -1
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: "t", Partitions: []kmsg.ListOffsetsRequestTopicPartition{latest}}}
	for next := int64(0); ; next++ {
		tour.Check(client.ProduceSync(ctx, &kgo.Record{Topic: "t", Value: fmt.Append(nil, next)}).FirstErr())
		if reply, err := request.RequestWith(ctx, client); err == nil {
			if end := reply.Topics[0].Partitions[0]; end.ErrorCode == 0 && end.Offset <= next {
				log.Fatalf("the end is %d after a write at %d", end.Offset, next)
			}
		}
		var records []*kgo.Record
		for len(records) == 0 {
			fetches := client.PollFetches(ctx)
			tour.Check(fetches.Err())
			records = fetches.Records()
		}
		if len(records) != 1 || records[0].Offset != next || string(records[0].Value) != fmt.Sprint(next) {
			log.Fatalf("expected record %d, and got %v", next, records)
		}
		fmt.Printf("at %d in epoch %d\n", next, records[0].LeaderEpoch)
		if _, err := os.Stat(os.Args[2]); err == nil {
			return
		}
	}
}
