package tests

import (
	"context"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

// manager is a controller-runtime manager on two clusters. While it leads, it mirrors the watched
// ConfigMaps of the first into its own namespace of the second, and creates numbered ones in the first.
type manager struct {
	t             *testing.T
	namespace     string
	first, second cluster.Cluster
	traffic
	stopped chan error

	createdMutex sync.Mutex
	acknowledged []int
}

func startManager(t *testing.T, namespace string, first, second *rest.Config) *manager {
	m := &manager{t: t, namespace: namespace, stopped: make(chan error, 1)}
	runner, err := ctrl.NewManager(m.record(first, "configmaps"), ctrl.Options{
		Cache:                   cache.Options{DefaultNamespaces: map[string]cache.Config{watched: {}}},
		Metrics:                 metrics.Options{BindAddress: "0"},
		Controller:              config.Controller{SkipNameValidation: new(true)},
		LeaderElection:          true,
		LeaderElectionID:        "leader",
		LeaderElectionNamespace: namespace,
		// On a loaded machine, an API server takes longer to start than the default lease allows.
		LeaseDuration: new(60 * time.Second),
		RenewDeadline: new(45 * time.Second),
		RetryPeriod:   new(500 * time.Millisecond),
	})
	require.NoError(t, err)
	m.first = runner
	m.second, err = cluster.New(m.record(second, "configmaps"), func(options *cluster.Options) {
		options.Cache.DefaultNamespaces = map[string]cache.Config{namespace: {}}
	})
	require.NoError(t, err)
	require.NoError(t, runner.Add(m.second))
	require.NoError(t, runner.Add(creator{m}))

	original := handler.TypedEnqueueRequestsFromMapFunc(func(_ context.Context, copy *corev1.ConfigMap) []ctrl.Request {
		return []ctrl.Request{{NamespacedName: client.ObjectKey{Namespace: watched, Name: copy.Name}}}
	})
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[ctrl.Request](5*time.Millisecond, time.Second)
	require.NoError(t, ctrl.NewControllerManagedBy(runner).
		For(&corev1.ConfigMap{}).
		WatchesRawSource(source.Kind(m.second.GetCache(), &corev1.ConfigMap{}, original)).
		WithOptions(controller.Options{RateLimiter: backoff}).
		Complete(m))
	go func() { m.stopped <- runner.Start(t.Context()) }()
	select {
	case <-runner.Elected():
	case err := <-m.stopped:
		t.Fatal(err)
	}
	return m
}

func (m *manager) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var original corev1.ConfigMap
	if err := m.first.GetClient().Get(ctx, request.NamespacedName, &original); err != nil {
		if client.IgnoreNotFound(err) == nil {
			copy := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: m.namespace, Name: request.Name}}
			err = client.IgnoreNotFound(m.second.GetClient().Delete(ctx, copy))
		}
		return ctrl.Result{}, err
	}
	copy := corev1apply.ConfigMap(original.Name, m.namespace).WithData(original.Data)
	return ctrl.Result{}, m.second.GetClient().Apply(ctx, copy, client.FieldOwner("mirror"), client.ForceOwnership)
}

// creator sends each number once, and under a generated name, so that a repeated create shows.
type creator struct{ *manager }

func (c creator) Start(ctx context.Context) error {
	number := 0
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		number++
		err := c.first.GetClient().Create(ctx, &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Namespace: c.namespace, GenerateName: "made-"},
			Data:       map[string]string{"number": strconv.Itoa(number)},
		})
		if err == nil {
			c.createdMutex.Lock()
			defer c.createdMutex.Unlock()
			c.acknowledged = append(c.acknowledged, number)
		}
	}, 200*time.Millisecond)
	return nil
}

func (m *manager) created() []int {
	m.createdMutex.Lock()
	defer m.createdMutex.Unlock()
	return m.acknowledged
}

func (m *manager) view() versions {
	return cachedConfigMaps(m.t, m.first)
}

func cachedConfigMaps(t *testing.T, cluster cluster.Cluster) versions {
	var list corev1.ConfigMapList
	require.NoError(t, cluster.GetCache().List(t.Context(), &list))
	found := versions{}
	for _, object := range list.Items {
		found.add(&object)
	}
	return found
}

// requireRunning fails if the manager has stopped, as it does on losing its lease.
func (m *manager) requireRunning() {
	select {
	case err := <-m.stopped:
		m.t.Fatalf("the manager %s has stopped: %v", m.namespace, err)
	default:
	}
}
