// This program runs the scenario that tests/clients/tour.rs describes, with kafka-go.
package main

import (
	"context"
	"time"

	"floodmark/clients/tour"

	"github.com/segmentio/kafka-go"
)

func main() {
	ctx, address := context.Background(), kafka.TCP(tour.Servers...)
	create := &kafka.CreateTopicsRequest{Topics: []kafka.TopicConfig{{Topic: "t", NumPartitions: 3, ReplicationFactor: 3}}}
	tour.Check(tour.Must((&kafka.Client{Addr: address}).CreateTopics(ctx, create)).Errors["t"])
	var writers []*kafka.Writer
	for codec := range tour.Codecs {
		writers = append(writers, &kafka.Writer{
			Addr: address, Topic: "t", Compression: kafka.Compression(codec), RequiredAcks: kafka.RequireAll,
			BatchTimeout: 10 * time.Millisecond, MaxAttempts: 30,
		})
	}
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: tour.Servers, GroupID: "g", Topic: "t", MaxWait: time.Second})
	defer reader.Close()

	tour.Run(func(codec int, values [][]byte) {
		var records []kafka.Message
		for _, value := range values {
			records = append(records, kafka.Message{Value: value})
		}
		tour.Check(writers[codec].WriteMessages(ctx, records...))
	}, func() [][]byte {
		// ReadMessage commits each record that it returns. If the commit fails, the caller has to try again.
		if record, err := reader.ReadMessage(ctx); err == nil {
			return [][]byte{record.Value}
		}
		return nil
	})
}
