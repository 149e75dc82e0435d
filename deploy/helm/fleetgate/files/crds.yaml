# The schemas refuse whatever the proxy could not understand. They also refuse an empty list or
# selector, which a template with no value gives, and which would otherwise cover everything.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: locks.fleetgate.dev
spec:
  group: fleetgate.dev
  scope: Namespaced
  names: {kind: Lock, plural: locks, singular: lock, categories: [fleetgate]}
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Level, type: string, jsonPath: .spec.level}
    - {name: Users, type: string, jsonPath: .spec.users}
    - {name: Selector, type: string, jsonPath: .spec.clusterSelector}
    - {name: Until, type: string, jsonPath: .spec.until}
    - {name: Reason, type: string, jsonPath: .spec.reason}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: A Lock stops requests through fleetgate, whatever the grants say. In the proxy's own namespace it covers the fleet, and in any other that namespace's clusters.
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            required: [reason]
            properties:
              reason:
                description: Shown to every caller that is stopped.
                type: string
                maxLength: 256
                pattern: '\S'
              level:
                description: What it stops. `writes` includes deletions and sessions, and `all` includes reads.
                type: string
                enum: [deletions, writes, all]
                default: writes
              users:
                description: With groups, the callers that it covers. The default is everyone.
                type: array
                minItems: 1
                maxItems: 100
                items: &name {type: string, maxLength: 1024, pattern: '^[^*\s](.*\S)?$'}
              groups: {type: array, minItems: 1, maxItems: 100, items: *name}
              exceptUsers: {type: array, maxItems: 100, items: *name}
              exceptGroups: {type: array, maxItems: 100, items: *name}
              clusterSelector:
                description: A label selector as kubectl takes it. With clusters, the clusters that it covers. The default is all.
                type: string
                maxLength: 1024
                pattern: '^( *(! *[-\w.]+(/[-\w.]+)?|[-\w.]+(/[-\w.]+)?( *(==?|!=) *[-\w.]*| +(in|notin) *\( *[-\w.]* *(, *[-\w.]* *)*\))?) *(,|$))+$'
                x-kubernetes-validations:
                - {rule: "!self.endsWith(',')", message: must not end with a comma}
              clusters:
                description: Ids, such as capi/team-a/prod-1.
                type: array
                minItems: 1
                maxItems: 1000
                items:
                  type: string
                  maxLength: 333
                  pattern: '^(capi|sveltos|kubermatic|kubermatic-seed|argocd|secret|file)/[a-z0-9][-a-z0-9]*/[a-z0-9][-a-z0-9.]*$'
              resources:
                description: Named as in grants, such as secrets or deployments.apps. Each includes its subresources. The default is all.
                type: array
                minItems: 1
                maxItems: 100
                items:
                  type: string
                  maxLength: 400
                  x-kubernetes-validations:
                  - rule: >-
                      self in ['*', 'nonresource'] || self.matches('^[a-z][-a-z0-9]*([.][-a-z0-9]+)+(/[-a-z0-9]+)?$') ||
                      self.matches('^(bindings|componentstatuses|configmaps|endpoints|events|limitranges|namespaces|nodes|persistentvolumeclaims|persistentvolumes|pods|podtemplates|replicationcontrollers|resourcequotas|secrets|serviceaccounts|services)(/[a-z]+)?$')
                    message: must be a resource's plural name with its API group, such as secrets, deployments.apps or pods/exec
              until:
                description: The default is until it is deleted.
                type: string
                format: date-time
                pattern: '^[1-8][0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]{1,9})?(Z|[-+][01][0-9]:[0-5][0-9])$'
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: deletionbudgets.fleetgate.dev
spec:
  group: fleetgate.dev
  scope: Namespaced
  names: {kind: DeletionBudget, plural: deletionbudgets, singular: deletionbudget, categories: [fleetgate]}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: Max clusters, type: integer, jsonPath: .spec.maxClusters}
    - {name: Window, type: string, jsonPath: .spec.window}
    - {name: Action, type: string, jsonPath: .spec.action}
    - {name: Selector, type: string, jsonPath: .spec.clusterSelector}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: A DeletionBudget limits the clusters in which one caller may delete through fleetgate. In the proxy's own namespace it covers the fleet, and in any other that namespace's clusters.
        type: object
        required: [spec]
        properties:
          # The name becomes a label's value on the Locks that the budget makes.
          metadata:
            type: object
            properties:
              name: {type: string, maxLength: 63}
          spec:
            type: object
            required: [maxClusters]
            properties:
              maxClusters:
                description: The clusters in which one caller may delete within the window.
                type: integer
                minimum: 0
                maximum: 1000
              window:
                description: How long a cluster counts after a caller's first deletion in it, such as 10m or 1h30m.
                type: string
                default: 10m
                maxLength: 32
                pattern: '^([0-9]+h)?([0-9]+m)?([0-9]+s)?$'
                x-kubernetes-validations:
                - rule: self != '' && duration(self) >= duration('1s') && duration(self) <= duration('720h')
                  message: must be from 1s to 720h
              action:
                description: Lock stops a caller that goes over. Report only counts, and writes an Event.
                type: string
                enum: [Lock, Report]
                default: Lock
              users:
                description: With groups, the callers that it covers. The default is everyone.
                type: array
                minItems: 1
                maxItems: 100
                items: &name {type: string, maxLength: 1024, pattern: '^[^*\s](.*\S)?$'}
              groups: {type: array, minItems: 1, maxItems: 100, items: *name}
              exceptUsers: {type: array, maxItems: 100, items: *name}
              exceptGroups: {type: array, maxItems: 100, items: *name}
              clusterSelector:
                description: A label selector as kubectl takes it. With clusters, the clusters that it covers. The default is all.
                type: string
                maxLength: 1024
                pattern: '^( *(! *[-\w.]+(/[-\w.]+)?|[-\w.]+(/[-\w.]+)?( *(==?|!=) *[-\w.]*| +(in|notin) *\( *[-\w.]* *(, *[-\w.]* *)*\))?) *(,|$))+$'
                x-kubernetes-validations:
                - {rule: "!self.endsWith(',')", message: must not end with a comma}
              clusters:
                description: Ids, such as capi/team-a/prod-1.
                type: array
                minItems: 1
                maxItems: 1000
                items:
                  type: string
                  maxLength: 333
                  pattern: '^(capi|sveltos|kubermatic|kubermatic-seed|argocd|secret|file)/[a-z0-9][-a-z0-9]*/[a-z0-9][-a-z0-9.]*$'
              exceptResources:
                description: Deletions that are not counted. `helm-records` stands for the Secrets and ConfigMaps in which Helm keeps revisions.
                type: array
                default: [pods, jobs.batch, events, events.events.k8s.io, leases.coordination.k8s.io, helm-records]
                maxItems: 100
                items:
                  type: string
                  maxLength: 400
                  x-kubernetes-validations:
                  - rule: >-
                      self in ['helm-records'] || self.matches('^[a-z][-a-z0-9]*([.][-a-z0-9]+)+(/[-a-z0-9]+)?$') ||
                      self.matches('^(bindings|componentstatuses|configmaps|endpoints|events|limitranges|namespaces|nodes|persistentvolumeclaims|persistentvolumes|pods|podtemplates|replicationcontrollers|resourcequotas|secrets|serviceaccounts|services)(/[a-z]+)?$')
                    message: must be a resource's plural name with its API group, such as secrets, deployments.apps or pods/exec
              approvals:
                description: Users whose deletions are not counted for a time.
                type: array
                maxItems: 100
                items:
                  type: object
                  required: [user, until, reason]
                  properties:
                    user: {type: string, minLength: 1, maxLength: 1024}
                    until:
                      type: string
                      format: date-time
                      pattern: '^[1-8][0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]{1,9})?(Z|[-+][01][0-9]:[0-5][0-9])$'
                    reason:
                      type: string
                      maxLength: 256
                      pattern: '\S'
          status:
            type: object
            properties:
              deletions:
                description: Each caller's first deletion in each cluster. The proxy writes this.
                type: array
                items:
                  type: object
                  required: [user, cluster, at]
                  properties:
                    user: {type: string}
                    cluster: {type: string}
                    at:
                      type: string
                      format: date-time
                      pattern: '^[1-8][0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]{1,9})?(Z|[-+][01][0-9]:[0-5][0-9])$'
