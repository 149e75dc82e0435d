package main

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

// name is the name of the ConfigMap, and of its field manager.
const name = "cluster-identity"

// runManager is an ordinary controller for one cluster. Nothing in it knows of fleetgate.
func runManager(ctx context.Context, cluster *rest.Config, id string) error {
	manager, err := ctrl.NewManager(cluster, ctrl.Options{
		Logger:     ctrl.Log.WithValues("cluster", id),
		Metrics:    metrics.Options{BindAddress: "0"},
		Controller: config.Controller{SkipNameValidation: new(true)},
		Cache: cache.Options{ByObject: map[client.Object]cache.ByObject{
			&corev1.ConfigMap{}: {Field: fields.OneTermEqualSelector("metadata.name", name)},
		}},
	})
	if err != nil {
		return err
	}
	err = ctrl.NewControllerManagedBy(manager).
		For(&corev1.Namespace{}).
		Watches(&corev1.ConfigMap{}, handler.EnqueueRequestsFromMapFunc(namespaceOf)).
		Complete(&reconciler{client: manager.GetClient(), id: id})
	if err != nil {
		return err
	}
	return manager.Start(ctx)
}

func namespaceOf(_ context.Context, object client.Object) []ctrl.Request {
	return []ctrl.Request{{NamespacedName: client.ObjectKey{Name: object.GetNamespace()}}}
}

type reconciler struct {
	client client.Client
	id     string
}

func (r *reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var namespace corev1.Namespace
	if err := r.client.Get(ctx, request.NamespacedName, &namespace); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if namespace.DeletionTimestamp != nil {
		return ctrl.Result{}, nil
	}
	identity := corev1apply.ConfigMap(name, namespace.Name).WithData(map[string]string{"id": r.id})
	return ctrl.Result{}, r.client.Apply(ctx, identity, client.FieldOwner(name), client.ForceOwnership)
}
