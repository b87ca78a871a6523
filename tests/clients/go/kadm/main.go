// Kadm uses franz-go's admin client to reassign t-0 to brokers 4 and 1, and to move broker 4's replica to another log
// directory. It prints the results of its requests. Usage: kadm BOOTSTRAP LOG-DIRECTORY-OF-BROKER-4
package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"floodmark/clients/tour"
)

func main() {
	admin, background := tour.Must(kadm.NewOptClient(kgo.SeedBrokers(tour.Servers...))), context.Background()
	directory, partition := os.Args[2], kadm.TopicsSet{"t": {0: {}}}
	assign := func(brokers ...int32) error {
		return tour.Must(admin.AlterPartitionAssignments(background, kadm.AlterPartitionAssignmentsReq{"t": {0: brokers}})).Error()
	}
	fmt.Println("unknown broker:", assign(9))
	tour.Check(assign(4, 1))
	until(func() bool { return len(tour.Must(admin.ListPartitionReassignments(background, partition))) == 0 })
	fmt.Println("nothing to cancel:", assign())

	moves := tour.Must(admin.AlterBrokerReplicaLogDirs(background, 4, kadm.AlterReplicaLogDirsReq{directory: partition}))
	tour.Check(moves["t"][0].Err)
	until(func() bool {
		log, _ := tour.Must(admin.DescribeBrokerLogDirs(background, 4, partition)).Lookup(directory, "t", 0)
		return log.Size > 0 && !log.IsFuture
	})
	fmt.Println("election:", tour.Must(admin.ElectLeaders(background, kadm.ElectPreferredReplica, partition))["t"][0].Err)
	level := kadm.FeatureUpdate{Feature: "floodmark.format", MaxVersionLevel: 1, UpgradeType: 1}
	fmt.Println("feature:", tour.Must(admin.UpdateFeatures(background, false, level)).Error())
}

func until(condition func() bool) {
	for !condition() {
		time.Sleep(20 * time.Millisecond)
	}
}
