// Logins is the login program that tests/clients/security.rs describes, for franz-go.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"time"

	"floodmark/clients/tour"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

func main() {
	ctx, trust, key, token := context.Background(), os.Args[2], os.Args[3], os.Args[4]
	password := scram.Auth{User: "alice", Pass: "alice-password"}
	logins := map[string][]sasl.Mechanism{
		"PLAIN":         {plain.Auth{User: password.User, Pass: password.Pass}.AsMechanism()},
		"SCRAM-SHA-256": {password.AsSha256Mechanism()},
		"SCRAM-SHA-512": {password.AsSha512Mechanism()},
		"OAUTHBEARER":   {oauth.Auth{Token: token}.AsMechanism()},
	}
	config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{tour.Must(tls.LoadX509KeyPair(key, key))}}
	config.RootCAs.AppendCertsFromPEM(tour.Must(os.ReadFile(trust)))

	for _, mechanism := range os.Args[5:] {
		topic := "franz-go-" + mechanism
		client := tour.Must(kgo.NewClient(kgo.SeedBrokers(tour.Servers...), kgo.DialTLSConfig(config),
			kgo.SASL(logins[mechanism]...), kgo.ConsumerGroup(topic), kgo.ConsumeTopics(topic), kgo.AllowAutoTopicCreation()))
		for range 12 {
			tour.Check(client.ProduceSync(ctx, &kgo.Record{Topic: topic, Value: make([]byte, 50_000)}).FirstErr())
			tour.Check(client.PollRecords(ctx, 1).Err())
			time.Sleep(250 * time.Millisecond)
		}
		client.Close()
		fmt.Println(topic)
	}
}
