package tests

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"fleetgate.dev/tests/lab"
)

type fault struct {
	name string
	// cause returns once the fault is shown to have happened, and is over.
	cause func(*fleet)
	// unnoticedBy names the clients of which no request may fail.
	unnoticedBy []string
	// forgetsVersions is set if the API server loses the history from which watches resume.
	forgetsVersions bool
}

var everyone = []string{goManager, kubeRs, python}

var faults = []fault{
	{name: "a token rotation", cause: (*fleet).rotateTokens, unnoticedBy: everyone},
	{name: "a certificate rotation", cause: (*fleet).rotateCertificates, unnoticedBy: everyone},
	{name: "a proxy restart", cause: (*fleet).restartProxy},
	// The other clients speak HTTP/1.1, where a request can cross the closing of an idle connection.
	{name: "a roll of two replicas", cause: (*fleet).rollReplicas, unnoticedBy: []string{goManager}},
	{name: "a cut link", cause: (*fleet).cutLinks},
	{name: "an API server restart", cause: (*fleet).restartAPIServers, forgetsVersions: true},
	{name: "a management outage", cause: (*fleet).takeManagementDown, unnoticedBy: everyone},
}

func (fault fault) assertLists(t *testing.T, lists map[string]int) {
	if fault.forgetsVersions {
		assert.LessOrEqual(t, lists[goManager], lists[directManager], "lists after %s", fault.name)
		assert.LessOrEqual(t, lists[kubeRs], 1, "lists of kube-rs after %s", fault.name)
		return
	}
	assert.Zero(t, lists[goManager], "lists after %s", fault.name)
	assert.Zero(t, lists[kubeRs], "lists of kube-rs after %s", fault.name)
	// The Python watcher gives up at any error, and its program then starts over.
	if slices.Contains(fault.unnoticedBy, python) {
		assert.Zero(t, lists[python], "lists of Python after %s", fault.name)
	}
}

func (f *fleet) rotateTokens() {
	for _, member := range f.members {
		next := member.NewAccount(lab.AllRules)
		f.rotate(member, member.WithToken(next.Token), next.User)
		member.account.Revoke()
	}
}

// rotateCertificates goes from a token to a certificate, and then to another.
func (f *fleet) rotateCertificates() {
	for _, user := range []string{"first-certificate", "second-certificate"} {
		for _, member := range f.members {
			old := member.link.Connections()
			require.NotEmpty(f.t, old)
			f.rotate(member, member.WithCertificate(user), user)
			lab.Until(f.t, "the old credential's connections to close", func() bool {
				return !slices.ContainsFunc(member.link.Connections(), func(open int) bool { return slices.Contains(old, open) })
			})
		}
	}
}

// rotate writes a credential to the cluster's Secret, and waits until the cluster sees its user.
func (f *fleet) rotate(member *member, credential *rest.Config, user string) {
	f.management.Enrol(member.name, member.link.Via(credential))
	reviews := kubernetes.NewForConfigOrDie(member.caller).AuthenticationV1().SelfSubjectReviews()
	lab.Until(f.t, "the new credential to be in use", func() bool {
		review, err := reviews.Create(f.t.Context(), &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
		require.NoError(f.t, err)
		return review.Status.UserInfo.Username == user
	})
}

func (f *fleet) restartProxy() {
	waitForFailures := f.expectFailures(everyone...)
	f.service.Route()
	f.replicas[0].Terminate()
	waitForFailures()
	f.replicas[0] = f.replicas[0].Replica()
	f.routeToReplicas()
}

// rollReplicas goes to two replicas, and replaces each as a Deployment does.
func (f *fleet) rollReplicas() {
	f.replicas = append(f.replicas, f.replicas[0].Replica())
	f.routeToReplicas()
	for number, old := range f.replicas {
		f.replicas[number] = old.Replica()
		f.routeToReplicas()
		old.Terminate()
		f.waitForMoreCreates()
	}
	lab.Until(f.t, "the watches to reach the new replicas", func() bool { return f.metric("fleetgate_open_streams") >= 4 })
}

func (f *fleet) routeToReplicas() {
	var addresses []string
	for _, replica := range f.replicas {
		addresses = append(addresses, replica.Address)
	}
	f.service.Route(addresses...)
}

// cutLinks cuts at the worst moment: each client has a create that was applied and not answered.
func (f *fleet) cutLinks() {
	var links []*lab.Link
	for _, member := range f.members {
		links = append(links, member.link, member.directLink)
	}
	waitForFailures := f.expectFailures(goManager, directManager, python)
	for _, link := range links {
		link.StallAfter(0)
	}
	for name, client := range f.clients {
		lab.Until(f.t, "an unanswered create of "+name, func() bool {
			return f.appliedCreates(name)[slices.Max(client.created())+1] > 0
		})
	}
	for _, link := range links {
		link.Cut()
	}
	waitForFailures()
	lab.Until(f.t, "a create to get OutcomeUnknown", func() bool { return f.errors("OutcomeUnknown") > 0 })
	lab.Until(f.t, "requests to find the link down", func() bool { return f.errors("Unreachable") >= 10 })
	for _, link := range links {
		link.Restore()
	}
}

func (f *fleet) restartAPIServers() {
	waitForFailures := f.expectFailures(goManager, directManager, python)
	for _, member := range f.members {
		member.Kill()
	}
	waitForFailures()
	for _, member := range f.members {
		member.Revive()
	}
	// An informer may be waiting to try again, and it finds its version gone only when it does.
	require.NoError(f.t, f.changeAnObject(f.t.Context(), "first"))
}

func (f *fleet) takeManagementDown() {
	stale := f.metric("fleetgate_review_cache_stale_total")
	f.management.Kill()
	lab.Until(f.t, "expired reviews to be used", func() bool {
		return f.metric("fleetgate_management_up") == 0 && f.metric("fleetgate_review_cache_stale_total") > stale+50
	})
	f.waitForMoreCreates()
	f.management.Revive()
	lab.Until(f.t, "the replicas to find it again", func() bool { return f.metric("fleetgate_management_up") == 2 })
}

// expectFailures returns a function that waits until each of these clients has had a new failure.
func (f *fleet) expectFailures(names ...string) (wait func()) {
	before := map[string]int{}
	for _, name := range names {
		before[name] = len(f.clients[name].failed())
	}
	return func() {
		for name, count := range before {
			lab.Until(f.t, name+" to meet the fault", func() bool { return len(f.clients[name].failed()) > count })
		}
	}
}

func (f *fleet) errors(reason string) float64 {
	return f.metric(fmt.Sprintf("fleetgate_errors_total{reason=%q}", reason))
}

func (f *fleet) metric(prefix string) (sum float64) {
	for _, replica := range f.replicas {
		sum += replica.Metric(prefix)
	}
	return sum
}
