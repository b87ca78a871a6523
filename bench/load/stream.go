package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"math/rand/v2"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const recordBytes, batchOverhead = 1000, 1000

// One producer writes as fast as it can, while one consumer compares each record with what belongs at its offset.
func stream() report {
	values, began := events(), time.Now()
	consumer := startReader(func(record *kgo.Record) {
		if !bytes.Equal(record.Value, values[(int(record.Offset)*partitions+int(record.Partition))%len(values)]) {
			log.Fatalf("partition %d has the wrong record at %d", record.Partition, record.Offset)
		}
	})
	sent := writeAll(values)
	consumer.finish(sent)
	return newReport(sent, time.Since(began), nil)
}

// The same with no consumer, and to a topic that need not be empty.
func fill() report {
	began := time.Now()
	return newReport(writeAll(events()), time.Since(began), nil)
}

// The same with one record of zeros to a batch.
func blank() report {
	began := time.Now()
	return newReport(writeAll([][]byte{make([]byte, *batch-batchOverhead)}), time.Since(began), nil)
}

// Returns how many it has written.
func writeAll(values [][]byte) int {
	options := []kgo.Opt{kgo.ProducerBatchMaxBytes(int32(*batch)), kgo.ProducerLinger(100 * time.Millisecond),
		kgo.MaxBufferedRecords(32_000_000 / len(values[0]))}
	if *zstd {
		options = append(options, kgo.ProducerBatchCompression(kgo.ZstdCompression()))
	}
	producer, began, sent := newProducer(options...), time.Now(), 0
	for ; sent < *records && (sent%1024 != 0 || time.Since(began) < *duration); sent++ {
		record := &kgo.Record{Partition: int32(sent % partitions), Value: values[sent%len(values)]}
		producer.Produce(context.Background(), record, checkDelivery)
	}
	check(producer.Flush(context.Background()))
	return sent
}

// Text like JSON, and enough of it that no batch has a value twice.
func events() [][]byte {
	random, values := rand.New(rand.NewPCG(1, 2)), make([][]byte, 2003)
	states := []string{"created", "paid", "packed", "shipped", "returned"}
	for index := range values {
		var value []byte
		for len(value) < recordBytes {
			value = fmt.Appendf(value, `{"order":%d,"customer":"%08x","state":"%s","cents":%d},`,
				random.IntN(1e9), random.Uint32(), states[random.IntN(len(states))], random.IntN(1e5))
		}
		values[index] = value[:recordBytes]
	}
	return values
}
