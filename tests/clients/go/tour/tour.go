// Package tour holds the parts of the scenario in tests/clients/tour.rs that the Go programs share.
package tour

import (
	"fmt"
	"os"
	"strings"
	"time"
)

const records = 30

var (
	Servers  = strings.Split(os.Args[1], ",")
	Protocol = os.Args[len(os.Args)-1]
	// Codecs are in the order of their numbers in the protocol.
	Codecs = []string{"none", "gzip", "snappy", "lz4", "zstd"}
)

// Run runs both halves of the scenario. write must send value number i to partition i%3 with the given codec, and read
// must commit the values that it returns.
func Run(write func(codec int, values [][]byte), read func() [][]byte) {
	seen := map[string]bool{}
	for half := 1; half <= 2; half++ {
		for codec, name := range Codecs {
			var values [][]byte
			for number := range records {
				values = append(values, fmt.Appendf(nil, "%d %s %d %s", half, name, number, strings.Repeat(".", 200)))
			}
			write(codec, values)
		}
		for len(seen) < half*len(Codecs)*records {
			for _, value := range read() {
				fmt.Printf("read %s\n", value)
				seen[string(value)] = true
			}
		}
		if half == 1 {
			fmt.Println("halfway")
			for _, err := os.Stat(os.Args[2]); err != nil; _, err = os.Stat(os.Args[2]) {
				time.Sleep(20 * time.Millisecond)
			}
		}
	}
}

func Check(err error) {
	if err != nil {
		panic(err)
	}
}

func Must[T any](value T, err error) T {
	Check(err)
	return value
}
