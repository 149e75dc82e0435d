package tests

import (
	"testing"

	"github.com/fluxcd/pkg/apis/meta"
	fluxclient "github.com/fluxcd/pkg/runtime/client"
	"github.com/fluxcd/pkg/ssa"
	"github.com/stretchr/testify/require"
	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"fleetgate.dev/tests/lab"
)

const tenant = "system:serviceaccount:default:tenant"

func TestFluxAppliesWithImpersonation(t *testing.T) {
	t.Parallel()
	clusters := lab.StartClusters(t, 2)
	management, managed := lab.NewManagement(clusters[0]), clusters[1]
	managed.Apply(`
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: tenant, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: tenant, namespace: default}]`)
	managed.WaitUntilAllowed(tenant, authorizationv1.ResourceAttributes{Namespace: "default", Resource: "configmaps", Verb: "patch"})
	id := management.Enrol("managed", managed.Admin())
	proxy := management.StartProxy(t, "")
	managementClient, err := client.New(management.Admin(), client.Options{})
	require.NoError(t, err)

	// This is how kustomize-controller makes its client for a Kustomization that has a kubeConfig and
	// a serviceAccountName. Flux drops file references, so the token is inline.
	newManager := func(t *testing.T, rules string) *ssa.ResourceManager {
		caller := management.NewAccount(rules)
		kubeconfig := lab.Kubeconfig(t, proxy.Config(id, caller.Token))
		management.WriteSecret(corev1apply.Secret(caller.Name, "default").WithData(map[string][]byte{"value": kubeconfig}))
		reference := &meta.KubeConfigReference{SecretRef: &meta.SecretKeyReference{Name: caller.Name}}
		remote, poller, err := fluxclient.NewImpersonator(managementClient,
			fluxclient.WithKubeConfig(reference, fluxclient.KubeConfigOptions{}, "default", nil),
			fluxclient.WithServiceAccount("", "tenant", "default"),
		).GetClient(t.Context())
		require.NoError(t, err)
		return ssa.NewResourceManager(remote, poller, ssa.Owner{Field: "kustomize-controller", Group: "lab.test"})
	}
	apply := func(manager *ssa.ResourceManager, manifests string) (*ssa.ChangeSet, error) {
		return manager.ApplyAllStaged(t.Context(), lab.Objects(t, manifests), ssa.DefaultApplyOptions())
	}
	manager := newManager(t, lab.FleetRules+`
- {apiGroups: [secret.fleetgate.dev], resources: [serviceaccounts], verbs: [impersonate]}`)

	t.Run("it applies, waits, corrects drift and prunes", func(t *testing.T) {
		manifest := configMap("default", "app", 1)
		requireAction := func(want ssa.Action) {
			changes, err := apply(manager, manifest)
			require.NoError(t, err)
			require.Equal(t, want, changes.Entries[0].Action)
			require.NoError(t, manager.WaitForSet(changes.ToObjMetadataSet(), ssa.DefaultWaitOptions()))
		}
		requireAction(ssa.CreatedAction)
		requireAction(ssa.UnchangedAction)
		managed.Apply(configMap("default", "app", 2))
		requireAction(ssa.ConfiguredAction)
		_, err := manager.DeleteAll(t.Context(), lab.Objects(t, manifest), ssa.DefaultDeleteOptions())
		require.NoError(t, err)
		require.Empty(t, versionsOn(t, managed.Server, configMapResource, "default"))
	})
	t.Run("the cluster holds it to the tenant's rights", func(t *testing.T) {
		_, err := apply(manager, configMap("kube-system", "app", 1))
		require.ErrorContains(t, err, `User "`+tenant+`" cannot patch`)
	})
	t.Run("without the grant it is refused, and does not act as the stored credential", func(t *testing.T) {
		_, err := apply(newManager(t, lab.FleetRules), configMap("default", "app", 1))
		// client-go drops the message of a refusal during discovery, and only logs its Warning header.
		require.True(t, apierrors.IsForbidden(err), err)
		require.Positive(t, proxy.Metric(`fleetgate_errors_total{reason="Forbidden"}`))
		require.Empty(t, versionsOn(t, managed.Server, configMapResource, "default"))
	})
}
