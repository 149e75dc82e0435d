package tests

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"fleetgate.dev/tests/lab"
)

const (
	listedObjects = 100
	objectSize    = 10_000
)

// listSubject is a kind of object on a server, with the informer that a controller would use for it.
type listSubject struct {
	name        string
	server      *lab.Server
	resource    schema.GroupVersionResource
	manifest    func(namespace, name string, size int) string
	newInformer func(*rest.Config) cache.SharedIndexInformer
}

// listRun is one informer, behind a proxy of its own whose link to the server can be cut.
type listRun struct {
	listSubject
	t        *testing.T
	proxy    *lab.Proxy
	service  *lab.Link
	link     *lab.Link
	traffic  traffic
	informer cache.SharedIndexInformer
}

// TestStreamingLists cuts an informer's first request, which by default is a streaming list.
func TestStreamingLists(t *testing.T) {
	t.Parallel()
	management := lab.NewManagement(lab.StartCluster(t))
	extensions := management.StartExtensions()
	extensions.ApplyFile(widgetCRD)
	caller := management.NewAccount(lab.FleetRules)
	subjects := []listSubject{
		{"protobuf", management.Server, configMapResource, configMap, func(config *rest.Config) cache.SharedIndexInformer {
			config.ContentType = protobufType
			return coreinformers.NewConfigMapInformer(kubernetes.NewForConfigOrDie(config), "default", 0, nil)
		}},
		{"JSON from the newest server", extensions, widgetResource, widget, func(config *rest.Config) cache.SharedIndexInformer {
			client := dynamic.NewForConfigOrDie(config)
			return dynamicinformer.NewFilteredDynamicInformer(client, widgetResource, "default", 0, nil, nil).Informer()
		}},
	}
	cuts := []struct {
		name string
		cut  func(*listRun)
	}{
		{"before the initial events", (*listRun).cutBefore},
		{"during the initial events", (*listRun).cutDuring},
		{"inside a large event, and so inside a gzip member", (*listRun).cutInside},
		{"just after the initial events", (*listRun).cutJustAfter},
		{"by a proxy restart after the initial events", (*listRun).restartAfter},
	}

	for _, subject := range subjects {
		for number := range listedObjects {
			subject.server.Apply(subject.manifest("default", fmt.Sprint("object-", number), objectSize))
		}
		for _, cut := range cuts {
			t.Run(subject.name+", cut "+cut.name, func(t *testing.T) {
				run := &listRun{listSubject: subject, t: t, link: lab.NewLink(t, subject.server.Address)}
				id := management.Enrol("listed", run.link.Via(subject.server.Admin()))
				run.proxy = management.StartProxy(t, lab.ServeItself)
				run.service = lab.NewLink(t, run.proxy.Address)
				config := run.proxy.Config(id, caller.Token)
				config.Host = "https://" + run.service.Address + "/clusters/" + id
				lab.WaitUntilServing(t, config)
				run.informer = subject.newInformer(run.traffic.record(config, subject.resource.Resource))
				cut.cut(run)
			})
		}
	}
}

func (r *listRun) cutBefore() {
	r.link.Cut()
	r.start()
	r.restoreAfterAFailure()
	r.waitForWholeSync()
	r.changeObjects()
	r.waitUntilEqual()
	require.Equal(r.t, 1, r.traffic.lists())
}

func (r *listRun) cutDuring() {
	r.startAndStall()
	r.link.Cut()
	r.changeObjects()
	r.restoreAfterAFailure()
	r.waitForWholeSync()
	r.waitUntilEqual()
	require.Equal(r.t, 2, r.traffic.lists())
}

func (r *listRun) cutInside() {
	r.server.Apply(r.manifest("default", "object-0", listedObjects*objectSize))
	r.cutDuring()
}

func (r *listRun) cutJustAfter() {
	// This pause is the fault: a slow list, whose watch is over a second old when its informer
	// begins to time it.
	r.startAndStall()
	time.Sleep(1200 * time.Millisecond)
	r.link.Restore()
	r.waitForWholeSync()
	r.link.Cut()
	r.changeObjects()
	r.restoreAfterAFailure()
	r.waitUntilEqual()
	require.Equal(r.t, 1, r.traffic.lists())
}

func (r *listRun) restartAfter() {
	r.start()
	r.waitForWholeSync()
	r.service.Route()
	r.proxy.Terminate()
	r.changeObjects()
	r.proxy = r.proxy.Replica()
	r.service.Route(r.proxy.Address)
	r.waitUntilEqual()
	require.Equal(r.t, 1, r.traffic.lists())
	require.Equal(r.t, 1, r.traffic.streamed())
}

func (r *listRun) start() {
	go r.informer.RunWithContext(r.t.Context())
}

// startAndStall returns once half of the initial events have passed.
func (r *listRun) startAndStall() {
	r.link.StallAfter(listedObjects * objectSize / 2)
	r.start()
	lab.Until(r.t, "the list to stall", func() bool { return r.link.IsStalled() && r.traffic.streamed() == 1 })
	require.False(r.t, r.informer.HasSynced())
}

func (r *listRun) restoreAfterAFailure() {
	lab.Until(r.t, "the informer to meet the cut", func() bool { return len(r.traffic.failed()) > 0 })
	r.link.Restore()
}

// waitForWholeSync fails if the informer takes a part of the list for the whole.
func (r *listRun) waitForWholeSync() {
	lab.Until(r.t, "the informer to sync", r.informer.HasSynced)
	require.Len(r.t, r.informer.GetStore().ListKeys(), listedObjects)
}

// changeObjects replaces the first object with a new one of the same name, and changes the last.
func (r *listRun) changeObjects() {
	objects := r.server.Dynamic.Resource(r.resource).Namespace("default")
	require.NoError(r.t, objects.Delete(r.t.Context(), "object-0", metav1.DeleteOptions{}))
	r.server.Apply(r.manifest("default", "object-0", objectSize))
	for _, size := range []int{objectSize + 1, objectSize} {
		r.server.Apply(r.manifest("default", fmt.Sprint("object-", listedObjects-1), size))
	}
}

func (r *listRun) waitUntilEqual() {
	want := versionsOn(r.t, r.server, r.resource, "default")
	lab.Eventually(r.t, "the informer to equal the server", func() error {
		got := versions{}
		for _, object := range r.informer.GetStore().List() {
			got.add(object.(metav1.Object))
		}
		return got.differenceFrom(want)
	})
}
