package tests

import (
	"errors"
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"fleetgate.dev/tests/lab"
)

const widgetCRD = "tests/go/testdata/chart/crds/widgets.yaml"

var (
	configMapResource = schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}
	widgetResource    = schema.GroupVersionResource{Group: "lab.test", Version: "v1", Resource: "widgets"}
)

// versions has the resource version of each object, by name.
type versions map[string]string

func (v versions) add(object metav1.Object) {
	v[object.GetName()] = object.GetResourceVersion()
}

func (v versions) differenceFrom(want versions) error {
	if difference := cmp.Diff(want, v); difference != "" {
		return errors.New(difference)
	}
	return nil
}

func versionsOn(t *testing.T, server *lab.Server, resource schema.GroupVersionResource, namespace string) versions {
	list, err := server.Dynamic.Resource(resource).Namespace(namespace).List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	found := versions{}
	for _, object := range list.Items {
		found.add(&object)
	}
	return found
}

func configMap(namespace, name string, size int) string {
	return fmt.Sprintf(`
apiVersion: v1
kind: ConfigMap
metadata: {name: %s, namespace: %s}
data: {text: %q}`, name, namespace, lab.Noise(size))
}

func widget(namespace, name string, size int) string {
	return fmt.Sprintf(`
apiVersion: lab.test/v1
kind: Widget
metadata: {name: %s, namespace: %s}
spec: {replicas: 1, text: %q}`, name, namespace, lab.Noise(size))
}

func namespace(name string) string {
	return "{apiVersion: v1, kind: Namespace, metadata: {name: " + name + "}}"
}
