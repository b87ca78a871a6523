// This program runs the scenario that tests/clients/tour.rs describes, with franz-go.
package main

import (
	"context"

	"floodmark/clients/tour"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func main() {
	ctx, seeds := context.Background(), kgo.SeedBrokers(tour.Servers...)
	var producers []*kgo.Client
	for _, codec := range []kgo.CompressionCodec{
		kgo.NoCompression(), kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(), kgo.ZstdCompression(),
	} {
		options := []kgo.Opt{seeds, kgo.ProducerBatchCompression(codec), kgo.RecordPartitioner(kgo.ManualPartitioner())}
		producers = append(producers, tour.Must(kgo.NewClient(options...)))
	}
	create := kmsg.NewPtrCreateTopicsRequest()
	create.Topics = []kmsg.CreateTopicsRequestTopic{{Topic: "t", NumPartitions: 3, ReplicationFactor: 3}}
	tour.Check(kerr.ErrorForCode(tour.Must(create.RequestWith(ctx, producers[0])).Topics[0].ErrorCode))

	options := []kgo.Opt{seeds, kgo.ConsumerGroup("g"), kgo.ConsumeTopics("t"), kgo.DisableAutoCommit()}
	if tour.Protocol == "consumer" {
		options = append(options, kgo.ServerSideBalancer())
	}
	consumer := tour.Must(kgo.NewClient(options...))
	defer consumer.Close()

	tour.Run(func(codec int, values [][]byte) {
		var records []*kgo.Record
		for number, value := range values {
			records = append(records, &kgo.Record{Topic: "t", Partition: int32(number % 3), Value: value})
		}
		tour.Check(producers[codec].ProduceSync(ctx, records...).FirstErr())
	}, func() (values [][]byte) {
		fetches := consumer.PollFetches(ctx)
		tour.Check(fetches.Err())
		fetches.EachRecord(func(record *kgo.Record) { values = append(values, record.Value) })
		tour.Check(consumer.CommitUncommittedOffsets(ctx))
		return values
	})
}
