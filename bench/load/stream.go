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

// stream has one producer write as fast as it can, while one consumer checks that each offset holds the right record.
func stream() report {
	values, began := events(), time.Now()
	consumer := startReader(func(record *kgo.Record) {
		if !bytes.Equal(record.Value, values[(int(record.Offset)**partitions+int(record.Partition))%len(values)]) {
			log.Fatalf("partition %d has the wrong record at %d", record.Partition, record.Offset)
		}
	})
	sent := writeAll(values)
	consumer.finish(sent)
	return newReport(sent, time.Since(began), nil)
}

// fill writes as fast as it can, without a consumer. The topic need not be empty.
func fill() report {
	began := time.Now()
	return newReport(writeAll(events()), time.Since(began), nil)
}

// blank writes batches that each hold one record of zeros, without a consumer.
func blank() report {
	began := time.Now()
	return newReport(writeAll([][]byte{make([]byte, *batch-batchOverhead)}), time.Since(began), nil)
}

// writeAll cycles through values until the record limit or the duration is reached, and returns how many it wrote.
func writeAll(values [][]byte) int {
	options := []kgo.Opt{kgo.ProducerBatchMaxBytes(int32(*batch)), kgo.ProducerLinger(100 * time.Millisecond),
		kgo.MaxBufferedRecords(32_000_000 / len(values[0]))}
	if *zstd {
		options = append(options, kgo.ProducerBatchCompression(kgo.ZstdCompression()))
	}
	producer, began, sent := newProducer(options...), time.Now(), 0
	for ; sent < *records && (sent%1024 != 0 || time.Since(began) < *duration); sent++ {
		record := &kgo.Record{Partition: int32(sent % *partitions), Value: values[sent%len(values)]}
		if *keys > 0 {
			record.Key = fmt.Append(nil, rand.IntN(*keys))
		}
		producer.Produce(context.Background(), record, checkDelivery)
	}
	check(producer.Flush(context.Background()))
	return sent
}

// events returns JSON-like values, and enough of them that no batch holds a value twice.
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
