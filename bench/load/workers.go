package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// The program fails if a group has not formed, or has accepted nothing, for this long.
const stallTimeout = time.Minute

// queue is one share group: its workers, and the bookkeeping that verifies what they get.
type queue struct {
	group   string
	workers []*kgo.Client
	// isDelivered has an entry for each job, by its number.
	isDelivered []atomic.Bool
	// latestByKey holds one more than the number of each key's latest job.
	latestByKey []atomic.Int64
	// accepted counts the jobs whose acceptance a broker has confirmed.
	accepted    atomic.Int64
	allAccepted chan struct{}
}

// joinQueues creates the workers of every group, and waits until all have their final assignments. They fetch nothing
// until they are started.
func joinQueues(jobs int) []*queue {
	// A worker fetches only while it polls, and so holds no more records than it has asked for.
	options := []kgo.Opt{kgo.ConsumeTopics(*topic), kgo.MaxConcurrentFetches(0),
		kgo.ShareAckCallback(func(_ *kgo.Client, results kgo.ShareAckResults) { check(results.Error()) })}
	if *isSingly {
		options = append(options, kgo.ShareMaxRecords(1), kgo.ShareMaxRecordsStrict())
	}
	var queues []*queue
	for group := range strings.SplitSeq(*groups, ",") {
		q := &queue{group: group, isDelivered: make([]atomic.Bool, jobs), latestByKey: make([]atomic.Int64, *keys),
			allAccepted: make(chan struct{})}
		for range *workers {
			q.workers = append(q.workers, newClient(append(options, kgo.ShareGroup(group), kgo.WithHooks(q))...))
		}
		queues = append(queues, q)
	}
	admin := newClient()
	defer admin.Close()
	deadline := time.Now().Add(stallTimeout)
	for _, q := range queues {
		for !q.hasFormed(admin) {
			if time.Now().After(deadline) {
				log.Fatalf("the %d workers of %s did not all get partitions within %v", *workers, q.group, stallTimeout)
			}
			time.Sleep(250 * time.Millisecond)
		}
	}
	return queues
}

// hasFormed says whether every worker has partitions, and is in the group's latest epoch.
func (q *queue) hasFormed(admin *kgo.Client) bool {
	request := kmsg.NewPtrShareGroupDescribeRequest()
	request.GroupIDs = []string{q.group}
	response, err := request.RequestWith(context.Background(), admin)
	// The coordinator may still be loading, or not know the group yet.
	if err != nil || len(response.Groups) != 1 || len(response.Groups[0].Members) != len(q.workers) {
		return false
	}
	group := response.Groups[0]
	for _, member := range group.Members {
		if member.MemberEpoch != group.GroupEpoch || len(member.Assignment.TopicPartitions) == 0 {
			return false
		}
	}
	return true
}

// awaitStart prints the line "ready", and waits for a line on the standard input. The caller can thus keep the forming
// of the groups out of what it measures.
func awaitStart() {
	fmt.Println("ready")
	must(bufio.NewReader(os.Stdin).ReadString('\n'))
}

func (q *queue) start(visit func(*kgo.Record)) {
	for _, worker := range q.workers {
		go q.work(worker, visit)
	}
}

// OnFetchRecordBuffered verifies a job and marks it as accepted, just before a poll returns it.
//
// Marking it after the poll would be too late. The client sometimes sends its next fetch while the poll is returning,
// and acknowledgements that miss that fetch wait for its response. If the partition is at its limit of locks, the fetch
// in turn waits for them, and every worker is idle for half a second.
func (q *queue) OnFetchRecordBuffered(job *kgo.Record) {
	q.verify(job)
	job.Ack(kgo.AckAccept)
}

// work polls, sends its acceptances, and waits for the broker's confirmation before it polls again.
func (q *queue) work(worker *kgo.Client, visit func(*kgo.Record)) {
	for {
		fetches := worker.PollFetches(context.Background())
		check(fetches.Err())
		fetches.EachRecord(visit)
		// The callback has seen the broker's answer by the time that this returns.
		check(worker.FlushAcks(context.Background()))
		count := int64(fetches.NumRecords())
		if count > 0 && q.accepted.Add(count) == int64(len(q.isDelivered)) {
			close(q.allAccepted)
		}
	}
}

// verify fails if a job is delivered for the second time, or out of its key's order.
func (q *queue) verify(job *kgo.Record) {
	number := jobNumber(job)
	if q.isDelivered[number].Swap(true) {
		log.Fatalf("%s got offset %d of partition %d twice", q.group, job.Offset, job.Partition)
	}
	if *isOrdered && q.latestByKey[jobKey(job)].Swap(number+1) > number {
		log.Fatalf("%s got offset %d of partition %d after a later record of its key", q.group, job.Offset, job.Partition)
	}
}

func (q *queue) awaitAllAccepted() {
	for {
		before := q.accepted.Load()
		select {
		case <-q.allAccepted:
			return
		case <-time.After(stallTimeout):
			if q.accepted.Load() == before {
				log.Fatalf("%s has accepted %d of %d records, and none for %v", q.group, before, len(q.isDelivered), stallTimeout)
			}
		}
	}
}
