package tests

import (
	"net/http"
	"path"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"helm.sh/helm/v4/pkg/action"
	"helm.sh/helm/v4/pkg/chart/loader"
	"helm.sh/helm/v4/pkg/kube"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"

	"fleetgate.dev/tests/lab"
)

const capiCluster = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: clusters.cluster.x-k8s.io}
spec:
  group: cluster.x-k8s.io
  scope: Namespaced
  names: {kind: Cluster, plural: clusters}
  versions:
  - {name: v1beta2, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: eks, namespace: default}`

// TestHelmWhileAnEKSSecretRotates replaces and revokes the token in the middle of each action.
func TestHelmWhileAnEKSSecretRotates(t *testing.T) {
	t.Parallel()
	const id = "capi/default/eks"
	clusters := lab.StartClusters(t, 2)
	management, managed := lab.NewManagement(clusters[0]), clusters[1]
	account := managed.NewAccount(lab.AllRules)
	management.Apply(capiCluster)
	management.WriteSecret(eksSecret(t, managed, account.Token))
	proxy := management.StartProxy(t, "")
	token := management.NewAccount(lab.FleetRules).Token
	lab.WaitUntilServing(t, proxy.Config(id, token))

	// Each action stops before it writes the chart's ConfigMap, until the test has rotated.
	paused, resume := make(chan struct{}), make(chan struct{})
	flags := genericclioptions.NewConfigFlags(true)
	flags.KubeConfig = new(proxy.KubeconfigFile(proxy.Address, id, token))
	flags.CacheDir = new(t.TempDir())
	flags.WrapConfigFn = func(config *rest.Config) *rest.Config {
		config.Wrap(func(next http.RoundTripper) http.RoundTripper {
			return roundTripper(func(request *http.Request) (*http.Response, error) {
				if request.Method == http.MethodPatch && path.Base(request.URL.Path) == "settings" {
					paused <- struct{}{}
					<-resume
				}
				return next.RoundTrip(request)
			})
		})
		return config
	}
	helm := action.NewConfiguration()
	require.NoError(t, helm.Init(flags, "default", "secret"))
	chart, err := loader.Load("testdata/chart")
	require.NoError(t, err)

	runAcrossARotation := func(run func() error, wantText string) {
		done := make(chan error, 1)
		go func() { done <- run() }()
		select {
		case <-paused:
		case err := <-done:
			t.Fatalf("the action ended before the rotation: %v", err)
		}
		old := account
		account = managed.NewAccount(lab.AllRules)
		management.WriteSecret(eksSecret(t, managed, account.Token))
		old.Revoke()
		resume <- struct{}{}
		require.NoError(t, <-done)

		settings, err := managed.Typed.CoreV1().ConfigMaps("default").Get(t.Context(), "settings", metav1.GetOptions{})
		require.NoError(t, err)
		require.Equal(t, wantText, settings.Data["text"])
		widget, err := managed.Dynamic.Resource(widgetResource).Namespace("default").Get(t.Context(), "app", metav1.GetOptions{})
		require.NoError(t, err)
		text, _, _ := unstructured.NestedString(widget.Object, "spec", "text")
		require.Equal(t, wantText, text)
	}

	runAcrossARotation(func() error {
		install := action.NewInstall(helm)
		install.ReleaseName = "app"
		install.Namespace = "default"
		install.WaitStrategy = kube.StatusWatcherStrategy
		install.Timeout = time.Minute
		_, err := install.Run(chart, map[string]any{"text": "first"})
		return err
	}, "first")
	runAcrossARotation(func() error {
		upgrade := action.NewUpgrade(helm)
		upgrade.Namespace = "default"
		upgrade.WaitStrategy = kube.StatusWatcherStrategy
		upgrade.Timeout = time.Minute
		_, err := upgrade.Run("app", chart, map[string]any{"text": "second"})
		return err
	}, "second")
	runAcrossARotation(func() error {
		rollback := action.NewRollback(helm)
		rollback.ServerSideApply = "auto"
		rollback.WaitStrategy = kube.StatusWatcherStrategy
		rollback.Timeout = time.Minute
		return rollback.Run("app")
	}, "first")

	history, err := action.NewHistory(helm).Run("app")
	require.NoError(t, err)
	require.Len(t, history, 3)
	require.EqualValues(t, 3, proxy.Metric("fleetgate_credential_rotations_total"))
}

// eksSecret has the three keys that Cluster API's AWS provider writes.
func eksSecret(t *testing.T, cluster *lab.Cluster, token string) *corev1apply.SecretApplyConfiguration {
	relative := cluster.WithToken("")
	relative.BearerTokenFile = "./token-file"
	return corev1apply.Secret("eks-kubeconfig", "default").WithData(map[string][]byte{
		"value":      lab.Kubeconfig(t, cluster.WithToken(token)),
		"relative":   lab.Kubeconfig(t, relative),
		"token-file": []byte(token),
	})
}
