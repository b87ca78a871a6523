// This program runs the scenario that tests/clients/tour.rs describes, with sarama.
package main

import (
	"context"

	"floodmark/clients/tour"

	"github.com/IBM/sarama"
)

type handler chan []byte

func (handler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (handler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (values handler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for record := range claim.Messages() {
		session.MarkMessage(record, "")
		values <- record.Value
	}
	return nil
}

func main() {
	configure := func(codec int) *sarama.Config {
		config := sarama.NewConfig()
		config.Producer.Compression, config.Producer.Partitioner = sarama.CompressionCodec(codec), sarama.NewManualPartitioner
		config.Producer.RequiredAcks, config.Producer.Return.Successes = sarama.WaitForAll, true
		config.Consumer.Offsets.Initial = sarama.OffsetOldest
		return config
	}
	admin := tour.Must(sarama.NewClusterAdmin(tour.Servers, configure(0)))
	tour.Check(admin.CreateTopic("t", &sarama.TopicDetail{NumPartitions: 3, ReplicationFactor: 3}, false))
	var producers []sarama.SyncProducer
	for codec := range tour.Codecs {
		producers = append(producers, tour.Must(sarama.NewSyncProducer(tour.Servers, configure(codec))))
	}

	group, values := tour.Must(sarama.NewConsumerGroup(tour.Servers, "g", configure(0))), make(handler, 1000)
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() {
		for ctx.Err() == nil {
			tour.Check(group.Consume(ctx, []string{"t"}, values))
		}
		stopped <- group.Close()
	}()

	tour.Run(func(codec int, values [][]byte) {
		var records []*sarama.ProducerMessage
		for number, value := range values {
			records = append(records, &sarama.ProducerMessage{Topic: "t", Partition: int32(number % 3), Value: sarama.ByteEncoder(value)})
		}
		tour.Check(producers[codec].SendMessages(records))
	}, func() [][]byte { return [][]byte{<-values} })
	stop()
	tour.Check(<-stopped)
}
