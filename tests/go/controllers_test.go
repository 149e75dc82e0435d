package tests

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"fleetgate.dev/tests/lab"
)

// watched is the namespace of the first cluster whose ConfigMaps keep changing.
const watched = "watched"

// The clients, each of which has a namespace of this name.
const (
	directManager = "direct-manager"
	goManager     = "manager"
	kubeRs        = "kube-rs"
	python        = "python"
)

// observedClient watches the namespace watched, and keeps creating numbered objects in its own.
type observedClient interface {
	view() versions
	lists() int
	failed() []string
	created() []int
	requireRunning()
}

// fleet is two managed clusters with their controllers. All but one call through the proxy. That
// one shows what a direct connection gives.
type fleet struct {
	t          *testing.T
	management *lab.Management
	members    []*member
	replicas   []*lab.Proxy
	service    *lab.Link
	managers   map[string]*manager
	clients    map[string]observedClient
	// watches follow both clusters, each in one namespace.
	watches map[string]*fleetWatch
	changes int
}

// member is a managed cluster.
type member struct {
	*lab.Cluster
	name, id string
	// account is the one whose token the cluster's Secret starts with.
	account *lab.Account
	// caller is how a controller reaches the cluster through the proxy.
	caller           *rest.Config
	link, directLink *lab.Link
}

// TestControllersThroughFaults causes one fault after another while objects change, and checks
// every client after each.
func TestControllersThroughFaults(t *testing.T) {
	t.Parallel()
	fleet := startFleet(t)
	fleet.waitUntilSettled()
	lease := fleet.lease()
	for _, fault := range faults {
		t.Log(fault.name)
		lists, failures := map[string]int{}, map[string]int{}
		for name, client := range fleet.clients {
			lists[name] = client.lists()
			failures[name] = len(client.failed())
		}

		stopChanging := fleet.keepChangingObjects()
		fault.cause(fleet)
		stopChanging()
		fleet.waitUntilSettled()

		for name, client := range fleet.clients {
			lists[name] = client.lists() - lists[name]
			if slices.Contains(fault.unnoticedBy, name) {
				assert.Empty(t, client.failed()[failures[name]:], "%s noticed %s", name, fault.name)
			}
			fleet.assertEachCreateAppliedOnce(name)
		}
		for _, watch := range fleet.watches {
			assert.False(t, watch.takeResets() > 0 && !fault.forgetsVersions, "a fleet watch was reset by %s", fault.name)
		}
		t.Log("new lists:", lists)
		fault.assertLists(t, lists)
		assert.Equal(t, lease.AcquireTime, fleet.lease().AcquireTime, "the lease was lost in %s", fault.name)
	}
}

func startFleet(t *testing.T) *fleet {
	clusters := lab.StartClusters(t, 3)
	f := &fleet{t: t, management: lab.NewManagement(clusters[0])}
	// Answers of the management cluster expire at once, so that its outage is felt.
	proxy := f.management.StartProxy(t, `
authentication: {tokenReview: {cacheAcceptedFor: 1s}}
authorization: {cacheAllowedFor: 1s, recheckInterval: 1s}`)
	f.replicas = []*lab.Proxy{proxy}
	f.service = lab.NewLink(t, proxy.Address)
	token := f.management.NewAccount(lab.FleetRules).Token

	var kubeconfigs []string
	for number, cluster := range clusters[1:] {
		m := &member{
			Cluster:    cluster,
			name:       fmt.Sprint("member-", number),
			account:    cluster.NewAccount(lab.AllRules),
			link:       lab.NewLink(t, cluster.Address),
			directLink: lab.NewLink(t, cluster.Address),
		}
		for _, name := range []string{watched, directManager, goManager, kubeRs, python} {
			m.Apply(namespace(name))
		}
		m.id = f.management.Enrol(m.name, m.link.Via(m.WithToken(m.account.Token)))
		kubeconfig := proxy.KubeconfigFile(f.service.Address, m.id, token)
		var err error
		m.caller, err = clientcmd.BuildConfigFromFlags("", kubeconfig)
		require.NoError(t, err)
		m.caller.QPS = -1
		lab.WaitUntilServing(t, m.caller)
		f.members = append(f.members, m)
		kubeconfigs = append(kubeconfigs, kubeconfig)
	}

	first, second := f.members[0], f.members[1]
	f.managers = map[string]*manager{
		goManager:     startManager(t, goManager, first.caller, second.caller),
		directManager: startManager(t, directManager, first.directLink.Via(first.Admin()), second.directLink.Via(second.Admin())),
	}
	f.clients = map[string]observedClient{
		goManager:     f.managers[goManager],
		directManager: f.managers[directManager],
		kubeRs:        startKubeRs(t, kubeconfigs[0], first.id, kubeRs),
		python:        startPython(t, kubeconfigs[0], first.id, python),
	}
	f.watches = map[string]*fleetWatch{}
	for _, name := range []string{watched, goManager} {
		f.watches[name] = startFleetWatch(t, first.caller, name, "")
	}
	// A watch with no version can be resumed only once it has seen more than new objects.
	for range 2 {
		require.NoError(t, f.changeAnObject(t.Context(), "first"))
		f.waitUntilSettled()
	}
	return f
}

// keepChangingObjects creates, changes and deletes watched objects until it is told to stop.
func (f *fleet) keepChangingObjects() (stop func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		// These writes fail while the API server is down, and nothing depends on any one of them.
		wait.UntilWithContext(ctx, func(context.Context) {
			_ = f.changeAnObject(f.t.Context(), fmt.Sprint("object-", f.changes%20))
			configMaps := f.members[0].Typed.CoreV1().ConfigMaps(watched)
			if f.changes%3 == 0 {
				_ = configMaps.Delete(f.t.Context(), fmt.Sprint("object-", (f.changes+7)%20), metav1.DeleteOptions{})
			}
		}, 200*time.Millisecond)
	}()
	return func() {
		cancel()
		<-done
	}
}

func (f *fleet) changeAnObject(ctx context.Context, name string) error {
	f.changes++
	object := corev1apply.ConfigMap(name, watched).WithData(map[string]string{"change": strconv.Itoa(f.changes)})
	_, err := f.members[0].Typed.CoreV1().ConfigMaps(watched).Apply(ctx, object, metav1.ApplyOptions{FieldManager: "lab"})
	return err
}

// waitUntilSettled waits until every client works again, and every cache equals its server.
func (f *fleet) waitUntilSettled() {
	first, second := f.members[0].Server, f.members[1].Server
	renewed := f.lease().RenewTime
	f.waitForMoreCreates()
	lab.Until(f.t, "the lease to be renewed", func() bool { return renewed.Before(f.lease().RenewTime) })
	for name, client := range f.clients {
		lab.Eventually(f.t, name+" to see every change", func() error {
			return client.view().differenceFrom(versionsOn(f.t, first, configMapResource, watched))
		})
	}
	for name, manager := range f.managers {
		lab.Eventually(f.t, name+" to mirror every change", func() error {
			if difference := cmp.Diff(f.data(first, watched, "change"), f.data(second, name, "change")); difference != "" {
				return errors.New(difference)
			}
			return cachedConfigMaps(f.t, manager.second).differenceFrom(versionsOn(f.t, second, configMapResource, name))
		})
	}
	// The manager keeps creating objects in its namespace of the first cluster, so that one never settles.
	for _, member := range f.members {
		for name, watch := range f.watches {
			if member == f.members[0] && name == goManager {
				continue
			}
			lab.Eventually(f.t, "the fleet watch to have "+name+" of "+member.name, func() error {
				return watch.view(member.id).differenceFrom(versionsOn(f.t, member.Server, configMapResource, name))
			})
		}
	}
}

func (f *fleet) waitForMoreCreates() {
	for name, client := range f.clients {
		// The first of these may have been under way already.
		wanted := len(client.created()) + 2
		lab.Until(f.t, name+" to create objects", func() bool {
			client.requireRunning()
			return len(client.created()) >= wanted
		})
	}
}

func (f *fleet) assertEachCreateAppliedOnce(name string) {
	acknowledged := f.clients[name].created()
	applied := f.appliedCreates(name)
	for number, count := range applied {
		assert.Equal(f.t, 1, count, "create %d of %s was applied more than once", number, name)
	}
	for _, number := range acknowledged {
		assert.Contains(f.t, applied, number, "a create of %s was lost", name)
	}
}

// appliedCreates counts the objects of each number that a client has made.
func (f *fleet) appliedCreates(name string) map[int]int {
	counts := map[int]int{}
	for _, text := range f.data(f.members[0].Server, name, "number") {
		number, err := strconv.Atoi(text)
		require.NoError(f.t, err)
		counts[number]++
	}
	return counts
}

// data returns one key of each ConfigMap in a namespace, by the ConfigMap's name.
func (f *fleet) data(server *lab.Server, namespace, key string) map[string]string {
	list, err := server.Typed.CoreV1().ConfigMaps(namespace).List(f.t.Context(), metav1.ListOptions{})
	require.NoError(f.t, err)
	values := map[string]string{}
	for _, object := range list.Items {
		values[object.Name] = object.Data[key]
	}
	return values
}

func (f *fleet) lease() coordinationv1.LeaseSpec {
	lease, err := f.members[0].Typed.CoordinationV1().Leases(goManager).Get(f.t.Context(), "leader", metav1.GetOptions{})
	require.NoError(f.t, err)
	return lease.Spec
}
