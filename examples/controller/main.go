// Controller tells the workloads of every cluster in a fleet where they run. It keeps a ConfigMap
// with the cluster's id in each namespace.
//
// It learns of clusters from fleetgate and reaches them through it, so it reads no Secret.
package main

import (
	"flag"
	"log/slog"
	"net/url"
	"os"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
)

func main() {
	server := flag.String("server", "https://fleetgate.fleetgate.svc:8443", "the URL of fleetgate")
	caFile := flag.String("ca-file", "/var/run/fleetgate/ca.crt", "the CA of fleetgate")
	tokenFile := flag.String("token-file", "/var/run/fleetgate/token", "this pod's token for fleetgate")
	selector := flag.String("cluster-selector", "", "a label selector for clusters")
	flag.Parse()
	ctrl.SetLogger(logr.FromSlogHandler(slog.Default().Handler()))

	// client-go reads the token file again when the kubelet renews it.
	proxy := &rest.Config{
		Host:            *server,
		BearerTokenFile: *tokenFile,
		TLSClientConfig: rest.TLSClientConfig{CAFile: *caFile},
	}
	client, err := rest.HTTPClientFor(proxy)
	if err != nil {
		slog.Error("cannot make a client for fleetgate", "error", err)
		os.Exit(1)
	}

	query := url.Values{"watch": {"true"}, "sendInitialEvents": {"true"}, "labelSelector": {*selector}}
	clusters := newClusters(proxy)
	followFleet(ctrl.SetupSignalHandler(), client, *server+"/fleet/v1/clusters?"+query.Encode(), clusters)
	clusters.keepOnly(nil)
}
