// An ordinary controller-runtime operator that knows nothing of flagship. It gives each Widget a finalizer, a Secret
// that the Widget owns, a status and an Event.
package main

import (
	"context"
	"log"
	"os"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/tools/events"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

const finalizer = "operator.example/cleanup"

type reconciler struct {
	client.Client
	events events.EventRecorder
}

func newWidget() *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{"apiVersion": "operator.example/v1", "kind": "Widget"}}
}

func (r *reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	widget := newWidget()
	if err := r.Get(ctx, request.NamespacedName, widget); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if widget.GetDeletionTimestamp() != nil {
		controllerutil.RemoveFinalizer(widget, finalizer)
		return ctrl.Result{}, r.Update(ctx, widget)
	}
	if controllerutil.AddFinalizer(widget, finalizer) {
		return ctrl.Result{}, r.Update(ctx, widget)
	}
	return ctrl.Result{}, r.provide(ctx, widget)
}

func (r *reconciler) provide(ctx context.Context, widget *unstructured.Unstructured) error {
	colour, _, err := unstructured.NestedString(widget.Object, "spec", "colour")
	if err != nil {
		return err
	}
	secret := &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: widget.GetNamespace(), Name: widget.GetName() + "-credentials"},
	}
	outcome, err := controllerutil.CreateOrUpdate(ctx, r.Client, secret, func() error {
		secret.Data = map[string][]byte{"colour": []byte(colour)}
		return controllerutil.SetControllerReference(widget, secret, r.Scheme())
	})
	if err != nil {
		return err
	}
	if outcome == controllerutil.OperationResultCreated {
		r.events.Eventf(widget, secret, corev1.EventTypeNormal, "Provided", "Provide", "made %s", secret.Name)
	}
	widget.Object["status"] = map[string]any{"colour": colour}
	return r.Status().Update(ctx, widget)
}

func run() error {
	ctrl.SetLogger(zap.New(zap.WriteTo(os.Stderr)))
	manager, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{Metrics: metrics.Options{BindAddress: "0"}})
	if err != nil {
		return err
	}
	operator := &reconciler{manager.GetClient(), manager.GetEventRecorder("widget-operator")}
	if err := ctrl.NewControllerManagedBy(manager).For(newWidget()).Owns(&corev1.Secret{}).Complete(operator); err != nil {
		return err
	}
	return manager.Start(ctrl.SetupSignalHandler())
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}
