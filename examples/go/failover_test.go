// A test that starts a cluster of its own. Run it with `go test`, with floodmark on the PATH.
package example

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"
)

type cluster struct {
	BootstrapServers string `json:"bootstrap_servers"`
	DataDir          string `json:"data_dir"`
}

func startCluster(t *testing.T) cluster {
	// The cluster lasts as long as `cat`, which ends when its input is closed or this process dies.
	command := exec.Command("floodmark", "cluster", "--port=0", "--temp", "--json", "--topic=orders:1", "--", "cat")
	command.Stderr = os.Stderr
	input, err := command.StdinPipe()
	check(t, err)
	output, err := command.StdoutPipe()
	check(t, err)
	check(t, command.Start())
	t.Cleanup(func() {
		check(t, input.Close())
		check(t, command.Wait())
	})
	var ready cluster
	check(t, json.NewDecoder(output).Decode(&ready))
	return ready
}

func (c cluster) chaos(t *testing.T, arguments ...string) {
	command := exec.Command("floodmark", append([]string{"chaos", "--data-dir", c.DataDir}, arguments...)...)
	command.Stderr = os.Stderr
	check(t, command.Run())
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestWritesGoOnWhenTheLeaderDies(t *testing.T) {
	cluster := startCluster(t)
	client, err := kgo.NewClient(kgo.SeedBrokers(strings.Split(cluster.BootstrapServers, ",")...))
	check(t, err)
	defer client.Close()

	check(t, client.ProduceSync(t.Context(), &kgo.Record{Topic: "orders"}).FirstErr())
	cluster.chaos(t, "kill", "leader:orders-0")
	record, err := client.ProduceSync(t.Context(), &kgo.Record{Topic: "orders"}).First()
	check(t, err)
	if record.Offset != 1 {
		t.Fatalf("the second record has offset %d", record.Offset)
	}
}
